# Defines the target symfuse_<name>: libsymfuse-<name>.so, which the library loads from its own folder on first use.
# A module cannot call into the library, so it has its own copy of the functions that throw errors.
function(symfuse_add_module name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_library(symfuse_${name} MODULE ${arg_SOURCES} ${PROJECT_SOURCE_DIR}/src/base/errors.cpp)
  set_target_properties(symfuse_${name} PROPERTIES OUTPUT_NAME symfuse-${name} INSTALL_RPATH $ORIGIN)
  target_include_directories(symfuse_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(symfuse_${name} PRIVATE fmt::fmt Threads::Threads ${arg_LIBRARIES})
  target_link_options(symfuse_${name} PRIVATE LINKER:--as-needed)
  add_dependencies(symfuse symfuse_${name})
  install(TARGETS symfuse_${name} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endfunction()
