# Adds the top-k kernels to symfuse_kernels, with that library's flags.

set(topk_isa_sources ${CMAKE_CURRENT_LIST_DIR}/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND topk_isa_sources ${CMAKE_CURRENT_LIST_DIR}/avx2.cpp ${CMAKE_CURRENT_LIST_DIR}/avx512.cpp)
  set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
  set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512_flags}")
endif()
# In every build type: without optimization the sorting network lives in memory.
set_property(SOURCE ${topk_isa_sources} APPEND PROPERTY COMPILE_OPTIONS -O2)
target_sources(symfuse_kernels PRIVATE ${CMAKE_CURRENT_LIST_DIR}/selector.cpp ${topk_isa_sources})
