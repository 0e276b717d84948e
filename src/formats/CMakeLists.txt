moiety_add_part(formats
  # files
  file.cpp json.cpp patterns.cpp safetensors.cpp settings.cpp tensor_folder.cpp
  # models
  dense.cpp families.cpp layer_spec.cpp load_layer.cpp model_spec.cpp names.cpp stored_layer.cpp window.cpp
  # quantised weights
  quantized/assemble.cpp quantized/rounding.cpp quantized/schemes.cpp quantized/stored_matrix.cpp quantized/unpack.cpp
  # adapters
  adapter_config.cpp adapter_views.cpp fused_layout.cpp load_adapter.cpp stored_adapter.cpp
  # what ranks compare
  adapter_fingerprint.cpp checkpoint_files.cpp
  # reports
  adapter_report.cpp inspect.cpp model_report.cpp report_text.cpp)
target_link_libraries(moiety_formats PRIVATE nlohmann_json::nlohmann_json pcre2 OpenMP::OpenMP_CXX)
# Every quantised weight passes through these loops, so they are optimised in debug builds too.
set_source_files_properties(quantized/rounding.cpp quantized/unpack.cpp PROPERTIES COMPILE_OPTIONS -O3)
