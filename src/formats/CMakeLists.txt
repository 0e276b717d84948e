moiety_add_part(formats
  # files
  file.cpp json.cpp patterns.cpp safetensors.cpp settings.cpp stored_view.cpp tensor_folder.cpp
  # models
  dense.cpp families.cpp layer_spec.cpp load_layer.cpp model_spec.cpp names.cpp stored_layer.cpp window.cpp
  # quantised weights
  quantized/assemble.cpp quantized/harmless_keys.cpp quantized/rounding.cpp quantized/schemes.cpp
  quantized/stored_matrix.cpp quantized/unpack.cpp
  # adapters
  adapter_config.cpp adapter_notes.cpp adapter_targets.cpp adapter_views.cpp dense_adapter.cpp fused_layout.cpp
  load_adapter.cpp pairing.cpp stored_adapter.cpp writer.cpp
  # what ranks compare
  adapter_fingerprint.cpp checkpoint_files.cpp
  # reports
  adapter_report.cpp inspect.cpp model_report.cpp report_text.cpp)
target_link_libraries(moiety_formats PRIVATE nlohmann_json::nlohmann_json pcre2)
# Every quantised weight passes through these loops, so they are optimised in debug builds too.
set_source_files_properties(quantized/rounding.cpp quantized/unpack.cpp PROPERTIES COMPILE_OPTIONS -O3)
