add_executable(moiety_cli main.cpp output.cpp run.cpp)
moiety_unite_folders(moiety_cli)
add_executable(moiety::cli ALIAS moiety_cli)
target_link_libraries(moiety_cli PRIVATE moiety_bench moiety moiety_internal CLI11::CLI11)
# One search path serves the build folder, an install and the Python package.
file(RELATIVE_PATH installed_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(moiety_cli PROPERTIES
  OUTPUT_NAME moiety
  EXPORT_NAME cli
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/${installed_libraries}")
