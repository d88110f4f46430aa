# Defines the object library symfuse_kernels: the CPU kernels and the part of base/ below them. It needs only fmt, so the
# tests can also build it alone for another architecture.

set(src ${CMAKE_CURRENT_LIST_DIR}/..)
set(cpu ${src}/kernels/cpu)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(isa_sources ${cpu}/avx2.cpp ${cpu}/avx_vnni.cpp ${cpu}/avx512.cpp ${cpu}/avx512_bf16.cpp ${cpu}/amx.cpp)
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND gemm_flags -fira-region=one)  # Or it spills sums at the edge of the loop.
  endif()
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  set_source_files_properties(${cpu}/avx2.cpp ${cpu}/avx_vnni.cpp PROPERTIES COMPILE_OPTIONS "${avx2_flags};${gemm_flags}")
  set_source_files_properties(${cpu}/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512_flags};${gemm_flags}")
  set_source_files_properties(${cpu}/avx512_bf16.cpp PROPERTIES COMPILE_OPTIONS "${avx512_flags};-mavx512bf16;${gemm_flags}")
  set_source_files_properties(${cpu}/amx.cpp PROPERTIES COMPILE_OPTIONS "${avx512_flags};-mamx-tile;-mamx-int8;-mamx-bf16")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(isa_sources ${cpu}/neon.cpp)
  # GCC's first scheduling pass hoists loads until the 24 sums spill.
  set_source_files_properties(${cpu}/neon.cpp PROPERTIES COMPILE_OPTIONS
                              "-march=armv8.2-a+dotprod;$<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>")
endif()
list(APPEND isa_sources ${cpu}/portable.cpp)
# In every build type: without optimization the sums live in memory.
set_property(SOURCE ${isa_sources} APPEND PROPERTY COMPILE_OPTIONS -O2)

# Attention's kernels have a file of the same name, and the same flags, for each instruction set that has its own.
foreach(source IN LISTS isa_sources)
  cmake_path(GET source FILENAME name)
  if(EXISTS ${cpu}/attention/${name})
    get_source_file_property(flags ${source} COMPILE_OPTIONS)
    set_source_files_properties(${cpu}/attention/${name} PROPERTIES COMPILE_OPTIONS "${flags}")
    list(APPEND isa_sources ${cpu}/attention/${name})
  endif()
endforeach()

set(attention_sources attender kv_rows lookahead states tiles)
list(TRANSFORM attention_sources REPLACE ".+" "${cpu}/attention/\\0.cpp")
set_source_files_properties(${attention_sources} PROPERTIES UNITY_GROUP attention)

set(format_sources codebooks dequantize fp4 fp8 gguf_codebooks gguf_few_levels gguf_small_blocks gguf_super_blocks
                   integers plain quantizers readers stack table wiring)
list(TRANSFORM format_sources REPLACE ".+" "${src}/kernels/formats/\\0.cpp")
set(gemm_sources block_sums coded_gemm coded_packer dense_gemm dense_packing gemm packed_weights stage_layout)
list(TRANSFORM gemm_sources REPLACE ".+" "${cpu}/\\0.cpp")
set_source_files_properties(${format_sources} PROPERTIES UNITY_GROUP formats)
set_source_files_properties(${gemm_sources} PROPERTIES UNITY_GROUP gemm)

add_library(symfuse_kernels OBJECT
  ${src}/base/doorbell.cpp
  ${src}/base/dtype.cpp
  ${src}/base/copy.cpp
  ${src}/base/errors.cpp
  ${src}/base/interruptible.cpp
  ${src}/base/overlap.cpp
  ${src}/base/pages.cpp
  ${src}/base/resources.cpp
  ${src}/base/tensors.cpp
  ${src}/base/thread_pool.cpp
  ${src}/base/trace.cpp
  ${cpu}/cpu_features.cpp
  ${cpu}/isa.cpp
  ${attention_sources}
  ${format_sources}
  ${gemm_sources}
  ${isa_sources})
set_target_properties(symfuse_kernels PROPERTIES UNITY_BUILD ${SYMFUSE_UNITY} UNITY_BUILD_MODE GROUP)
target_include_directories(symfuse_kernels PUBLIC ${src} ${src}/../include)
target_link_libraries(symfuse_kernels PUBLIC fmt::fmt Threads::Threads)

include(${cpu}/topk/kernels.cmake)
