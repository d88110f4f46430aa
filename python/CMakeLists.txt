find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3 CONFIG REQUIRED)

nanobind_add_module(symfuse_python NB_SUPPRESS_WARNINGS NOMINSIZE STABLE_ABI
                    native/array.cpp native/attention.cpp native/grouped.cpp native/linear.cpp native/links.cpp
                    native/matmul.cpp native/messenger.cpp native/module.cpp native/moe.cpp native/one_sided.cpp
                    native/placement.cpp native/pin.cpp native/point_to_point.cpp native/team.cpp native/topk.cpp
                    native/weight.cpp)
target_link_libraries(symfuse_python PRIVATE symfuse::symfuse fmt::fmt ${CMAKE_DL_LIBS} Threads::Threads)
add_dependencies(symfuse_python symfuse_cli)

set(package ${CMAKE_CURRENT_BINARY_DIR}/symfuse)
set_target_properties(symfuse_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
  include(wheel.cmake)
else()
  # With links to the sources and the program, this folder is the package: put its parent in PYTHONPATH.
  file(MAKE_DIRECTORY ${package})
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/symfuse symfuse/*)
  list(REMOVE_ITEM entries __pycache__)
  foreach(entry IN LISTS entries)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/symfuse/${entry} ${package}/${entry} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)
endif()
