# A relocatable package: the program finds the library, and the library's CMake files find both, by relative paths.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/symfuse)

install(TARGETS symfuse EXPORT symfuse)
install(DIRECTORY include/symfuse TYPE INCLUDE)
if(SYMFUSE_BUILD_CLI)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  # The program has one RUNPATH, for where it is installed and for the build folder. CMake drops a repeated entry.
  set_target_properties(symfuse_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib};$ORIGIN/../lib" EXPORT_NAME cli)
  install(TARGETS symfuse_cli EXPORT symfuse)
endif()

# The library's own dependencies are private, so the exported targets are the whole package.
install(EXPORT symfuse NAMESPACE symfuse:: FILE symfuseConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(symfuseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/symfuseConfigVersion.cmake DESTINATION ${package_dir})
