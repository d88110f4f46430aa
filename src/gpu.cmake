# The library's half of the GPU back end, which needs nothing of CUDA to build.
set(gpu_sources
  runtime/gpu/devices.cpp
  runtime/gpu/job_gpu.cpp
  runtime/gpu/segment.cpp
  runtime/gpu/team_gpu.cpp
  collectives/gpu_mover.cpp
  ops/matmul/gpu/gather.cpp
  ops/matmul/gpu/product.cpp
  ops/matmul/gpu/reduce.cpp
  ops/moe/gpu/backend.cpp
  ops/moe/gpu/batches.cpp
  ops/moe/gpu/experts.cpp
  ops/moe/gpu/forward.cpp
  ops/moe/gpu/weights.cpp)
target_sources(symfuse_core PRIVATE ${gpu_sources})
set_source_files_properties(${gpu_sources} PROPERTIES UNITY_GROUP gpu)

include(${PROJECT_SOURCE_DIR}/cmake/cuda.cmake)
set(with_cuda ${with_cuda} PARENT_SCOPE)
include(kernels/cuda/cuda.cmake)
