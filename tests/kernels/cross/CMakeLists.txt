# The kernel tests alone, built for aarch64 and run under qemu-user. They use only headers and sources of the host's
# packages, so no aarch64 library but the toolchain's is needed.

cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(symfuse_cross LANGUAGES C CXX)

set(root ${PROJECT_SOURCE_DIR}/../../..)
set(CMAKE_CXX_FLAGS_RELEASE -O1)
include(${root}/cmake/compiler.cmake)
find_package(Threads REQUIRED)
add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL SYSTEM)
add_library(fmt::fmt INTERFACE IMPORTED)
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
include(${root}/src/kernels/kernels.cmake)

add_executable(neon_test ../attention_kernels_test.cpp ../coded_gemm_test.cpp ../gemm_test.cpp
                         ../row_kernels_test.cpp ../topk_kernels_test.cpp)
target_include_directories(neon_test PRIVATE ${root}/tests)
target_compile_definitions(neon_test PRIVATE SYMFUSE_EXPECTED_ISA="neon")
target_link_libraries(neon_test PRIVATE symfuse_kernels gmock_main)

enable_testing()
set(qemu qemu-aarch64 -L /usr/aarch64-linux-gnu)
add_test(NAME NeonKernels COMMAND ${qemu} -cpu neoverse-n1 $<TARGET_FILE:neon_test> --gtest_filter=-*/portable)
add_test(NAME PortableKernelsWithoutDotProducts
         COMMAND ${qemu} -cpu cortex-a53 $<TARGET_FILE:neon_test> --gtest_filter=-Emulation.*)
