moiety_add_part(formats file.cpp json.cpp safetensors.cpp)
target_link_libraries(moiety_formats PRIVATE nlohmann_json::nlohmann_json pcre2)
