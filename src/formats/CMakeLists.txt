moiety_add_part(formats
  io/file.cpp io/json.cpp io/safetensors.cpp io/settings.cpp io/stored_view.cpp io/tensor_folder.cpp

  model/checkpoint.cpp model/checkpoint_files.cpp model/dense.cpp model/families.cpp model/layer_spec.cpp
  model/load_layer.cpp model/model_spec.cpp model/names.cpp model/stored_layer.cpp model/stored_model.cpp
  model/window.cpp

  model/quantized/assemble.cpp model/quantized/grid_search.cpp model/quantized/harmless_keys.cpp
  model/quantized/rounding.cpp model/quantized/schemes.cpp model/quantized/stored_matrix.cpp model/quantized/unpack.cpp

  peft/adapter_config.cpp peft/adapter_fingerprint.cpp peft/adapter_notes.cpp peft/adapter_targets.cpp
  peft/adapter_tensor.cpp peft/adapter_views.cpp peft/dense_adapter.cpp peft/fused_layout.cpp peft/load_adapter.cpp
  peft/pairing.cpp peft/other_files.cpp peft/patterns.cpp peft/side_files.cpp peft/stored_adapter.cpp peft/writer.cpp

  inspect/adapter_report.cpp inspect/inspect.cpp inspect/model_report.cpp inspect/report_text.cpp)
target_link_libraries(moiety_formats PRIVATE pcre2)
# Every quantised weight passes through these loops, so they are optimised in debug builds too.
set_source_files_properties(model/quantized/grid_search.cpp model/quantized/rounding.cpp model/quantized/unpack.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
