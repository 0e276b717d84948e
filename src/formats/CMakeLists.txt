moiety_add_part(formats
  # files
  file.cpp json.cpp patterns.cpp safetensors.cpp settings.cpp tensor_folder.cpp
  # models
  families.cpp load_layer.cpp model_spec.cpp names.cpp stored_layer.cpp
  # adapters
  adapter_config.cpp adapter_views.cpp fused_layout.cpp load_adapter.cpp stored_adapter.cpp
  # reports
  adapter_report.cpp inspect.cpp model_report.cpp report_text.cpp)
target_link_libraries(moiety_formats PRIVATE nlohmann_json::nlohmann_json pcre2)
