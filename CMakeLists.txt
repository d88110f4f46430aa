cmake_minimum_required(VERSION 3.25)
project(symfuse VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "A symmetric-memory runtime with fused compute and communication operators")

option(SYMFUSE_BUILD_CLI "Build the symfuse program" ON)
option(SYMFUSE_BUILD_SHMEM "Build the OpenSHMEM library" ON)
option(SYMFUSE_BUILD_PYTHON "Build the Python package, which needs nanobind and the program" OFF)
option(SYMFUSE_BUILD_TESTS "Build the tests" OFF)
option(SYMFUSE_BUILD_BENCH "Build the benchmarks, which need their peers" OFF)
option(SYMFUSE_WERROR "Treat warnings as errors" OFF)
set(SYMFUSE_LLAMA_SOURCE "" CACHE PATH "llama.cpp's sources, to build the back end for")
set(SYMFUSE_GGML_VERSION "" CACHE STRING "The ggml that the back end accepts, if not that of those sources")
set(SYMFUSE_SANITIZE "" CACHE STRING "The value of -fsanitize, such as thread or address,undefined")

include(GNUInstallDirs)
include(cmake/compiler.cmake)
include(cmake/modules.cmake)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc>=2.5)

# CMake pads the RUNPATH of what can be installed with empty entries, to rewrite it in place, and the loader takes those
# for the current folder. So these binaries get their final RUNPATH when they are linked.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
add_subdirectory(src)
if(SYMFUSE_BUILD_SHMEM)
  add_subdirectory(src/openshmem)
endif()
if(SYMFUSE_BUILD_CLI)
  add_subdirectory(cli)
  add_subdirectory(llama)
endif()
if(NOT SKBUILD)  # Only a wheel installs anything of what follows.
  set(CMAKE_BUILD_WITH_INSTALL_RPATH OFF)
endif()
if(SYMFUSE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(SYMFUSE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(SYMFUSE_BUILD_SHMEM AND SYMFUSE_BUILD_CLI)
    add_subdirectory(tests/openshmem)
  endif()
  add_subdirectory(examples EXCLUDE_FROM_ALL)  # For clang-tidy; a test builds them against the installed package.
endif()
if(SYMFUSE_BUILD_BENCH)
  add_subdirectory(bench)
endif()
if(NOT SKBUILD)  # A wheel has python/wheel.cmake instead.
  include(cmake/install.cmake)
endif()
