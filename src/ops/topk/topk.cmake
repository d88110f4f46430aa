# Adds top-k and the gate to the library.

include(${CMAKE_CURRENT_LIST_DIR}/../../kernels/cpu/topk/kernels.cmake)

target_sources(symfuse_core PRIVATE
  ${CMAKE_CURRENT_LIST_DIR}/check.cpp
  ${CMAKE_CURRENT_LIST_DIR}/executor.cpp
  ${CMAKE_CURRENT_LIST_DIR}/route.cpp
  ${CMAKE_CURRENT_LIST_DIR}/segments.cpp
  ${CMAKE_CURRENT_LIST_DIR}/topk.cpp)
