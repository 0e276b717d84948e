# The option MOIETY_UNITY. Most of a small file's compile time goes to the standard library's headers, so the C++ files
# of a target that share a folder are compiled as one unit. A file with compile options of its own stays apart.
option(MOIETY_UNITY "Compile the C++ files of each folder as one unit" ON)

# Call it after the target has all its sources.
function(moiety_unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${MOIETY_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
