# Adds top-k and the gate to symfuse_kernels and symfuse_core. It takes avx2_flags from kernels.cmake.

set(topk_kernels ${CMAKE_CURRENT_LIST_DIR}/../../kernels/cpu/topk)
set(topk_isa_sources ${topk_kernels}/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND topk_isa_sources ${topk_kernels}/avx2.cpp)
  set_source_files_properties(${topk_kernels}/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
endif()
# In every build type: without optimization the sorting network lives in memory.
set_property(SOURCE ${topk_isa_sources} APPEND PROPERTY COMPILE_OPTIONS -O2)
target_sources(symfuse_kernels PRIVATE ${topk_kernels}/selector.cpp ${topk_isa_sources})

target_sources(symfuse_core PRIVATE
  ${CMAKE_CURRENT_LIST_DIR}/check.cpp
  ${CMAKE_CURRENT_LIST_DIR}/executor.cpp
  ${CMAKE_CURRENT_LIST_DIR}/route.cpp
  ${CMAKE_CURRENT_LIST_DIR}/segments.cpp
  ${CMAKE_CURRENT_LIST_DIR}/topk.cpp)
