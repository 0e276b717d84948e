moiety_add_part(c_api adapters.cpp backward.cpp callbacks.cpp convert.cpp layer.cpp linear.cpp options.cpp parallel.cpp
  status.cpp tensors.cpp)
set_source_files_properties(status.cpp PROPERTIES COMPILE_DEFINITIONS MOIETY_VERSION="${PROJECT_VERSION}")
