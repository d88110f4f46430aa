# The tests of the CUDA back end, linked twice: gpu_test for a GPU, and emulated_gpu_test for the host.

if(NOT with_cuda)
  return()
endif()
find_package(CUDAToolkit REQUIRED)

# The library loads the module beside it, so a copy of it in this folder loads the emulated one. LD_LIBRARY_PATH then
# gives any program GPUs.
set(emulated ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/emulated)

add_library(cuda_emulator SHARED emulator/cublaslt.cpp emulator/devices.cpp emulator/memory.cpp emulator/streams.cpp
                                 emulator/threads.cpp)
target_include_directories(cuda_emulator PUBLIC emulator/include)
target_include_directories(cuda_emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
set_target_properties(cuda_emulator PROPERTIES CXX_VISIBILITY_PRESET default UNITY_BUILD ${SYMFUSE_UNITY})

add_library(emulated_cuda MODULE ${cuda_kernels} ${PROJECT_SOURCE_DIR}/src/base/errors.cpp)
set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX)
target_compile_options(emulated_cuda PRIVATE -fno-strict-aliasing)
target_link_libraries(emulated_cuda PRIVATE symfuse_cuda_host cuda_emulator)
set_target_properties(emulated_cuda PROPERTIES OUTPUT_NAME symfuse-cuda LIBRARY_OUTPUT_DIRECTORY ${emulated}
                                               UNITY_BUILD ${SYMFUSE_UNITY})

add_custom_target(emulated_gpu ALL DEPENDS symfuse emulated_cuda
                  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_SONAME_FILE:symfuse> ${emulated})

add_library(gpu_tests OBJECT gpu.cpp mirror.cpp operators_test.cpp runtime_test.cpp)
target_link_libraries(gpu_tests PUBLIC test_support)
target_include_directories(gpu_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
set_target_properties(gpu_tests PROPERTIES UNITY_BUILD ${SYMFUSE_UNITY})
target_compile_options(gpu_tests PRIVATE -fno-inline)  # The mirror finds each operator by its return address.

function(add_gpu_suite name runtime)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE gpu_tests operator_tests more_operator_tests symfuse::symfuse
                                        ${runtime} ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON)
endfunction()

add_gpu_suite(emulated_gpu_test cuda_emulator)
add_dependencies(emulated_gpu_test emulated_gpu)
target_link_options(emulated_gpu_test BEFORE PRIVATE LINKER:-rpath,${emulated})
gtest_discover_tests(emulated_gpu_test TEST_PREFIX Emulated. NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 300 LABELS cuda)

if(NOT SYMFUSE_SANITIZE)  # What scripts/gpu-check.sh runs.
  add_gpu_suite(gpu_test CUDA::cudart_static)
  add_library(bench_gpu MODULE ${PROJECT_SOURCE_DIR}/bench/gpu_operators.cpp)
  target_link_libraries(bench_gpu PRIVATE symfuse::symfuse)
endif()
