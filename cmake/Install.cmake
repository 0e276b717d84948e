# `cmake --install`, and find_package(moiety) over an installed copy or over the build folder.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moiety)
target_compile_features(moiety INTERFACE cxx_std_20)
install(TARGETS moiety moiety_cli EXPORT moiety INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/moiety TYPE INCLUDE)

install(EXPORT moiety NAMESPACE moiety:: FILE moietyConfig.cmake DESTINATION ${package_folder})
export(EXPORT moiety NAMESPACE moiety:: FILE moietyConfig.cmake)
write_basic_package_version_file(moietyConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moietyConfigVersion.cmake DESTINATION ${package_folder})
