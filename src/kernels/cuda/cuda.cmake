# Defines the module symfuse_cuda. The tests make a second one of symfuse_cuda_host and cuda_kernels, for the host.

set(here ${CMAKE_CURRENT_LIST_DIR})
set(cuda_kernels ${here}/arrays.cu ${here}/moe.cu ${here}/route.cu ${here}/topk.cu CACHE INTERNAL "")

if(NOT with_cuda)
  file(REMOVE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libsymfuse-cuda.so)  # One from an earlier build would go stale.
  return()
endif()

add_library(symfuse_cuda_host OBJECT ${here}/context.cpp ${here}/gemm.cpp ${here}/module.cpp ${here}/sharing.cpp
                                     ${PROJECT_SOURCE_DIR}/src/base/dtype.cpp)
target_include_directories(symfuse_cuda_host PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_include_directories(symfuse_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(symfuse_cuda_host PUBLIC fmt::fmt)
set_target_properties(symfuse_cuda_host PROPERTIES UNITY_BUILD ${SYMFUSE_UNITY})
if(SYMFUSE_SANITIZE)
  return()  # NVIDIA's libraries have sanitizers of their own.
endif()

# nvcc is called directly, since CMake 3.25 cannot ask it for C++20. As on CPUs, no multiply-add is fused.
set(nvcc_flags -std=c++20 -O3 --fmad=false --expt-relaxed-constexpr -ccbin ${CMAKE_CXX_COMPILER}
               -Xcompiler=-fPIC,-fvisibility=hidden -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
               -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include)
if(SYMFUSE_WERROR)
  list(APPEND nvcc_flags --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
# One PTX for all cards halves the time, and these kernels use nothing that the oldest lacks.
list(GET SYMFUSE_CUDA_ARCHITECTURES 0 oldest)
list(JOIN SYMFUSE_CUDA_ARCHITECTURES ",sm_" cards)
list(APPEND nvcc_flags --gpu-architecture=compute_${oldest} --gpu-code=compute_${oldest},sm_${cards})

foreach(source IN LISTS cuda_kernels)
  cmake_path(GET source FILENAME name)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building CUDA object ${name}.o" VERBATIM
                     COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_flags} -MD -MF ${object}.d -c ${source} -o ${object})
  list(APPEND cuda_objects ${object})
endforeach()

# A runtime of its own cannot clash with the program's.
symfuse_add_module(cuda SOURCES ${cuda_objects} LIBRARIES symfuse_cuda_host CUDA::cudart_static CUDA::cublasLt)
