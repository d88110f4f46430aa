find_package(nlohmann_json 3 REQUIRED)
find_package(OpenMP REQUIRED)

add_library(bench_harness STATIC bandwidth.cpp cold_caches.cpp cold_layers.cpp distance.cpp harness.cpp peak.cpp
                                 workload.cpp)
target_link_libraries(bench_harness PUBLIC symfuse::symfuse PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

add_executable(bench_slicing slicing.cpp side.cpp)
target_link_libraries(bench_slicing PRIVATE bench_harness Threads::Threads)

add_executable(bench_scaling scaling.cpp)
target_link_libraries(bench_scaling PRIVATE bench_harness nlohmann_json::nlohmann_json)

# The module that pytorch.py loads.
add_library(bench_python_floor MODULE python_floor.cpp)
target_link_libraries(bench_python_floor PRIVATE symfuse::symfuse)

# scripts/bench.sh fetches and builds ggml. clang-tidy needs only its headers.
set(ggml_headers ${PROJECT_SOURCE_DIR}/build-ggml-source/ggml/include)
set(ggml_libraries ${PROJECT_SOURCE_DIR}/build-ggml/native/bin)
if(EXISTS ${ggml_headers})
  add_library(bench_ggml STATIC ggml_support.cpp)
  target_include_directories(bench_ggml SYSTEM PUBLIC ${ggml_headers})
  target_link_libraries(bench_ggml PUBLIC bench_harness ${ggml_libraries}/libggml-cpu.so ${ggml_libraries}/libggml-base.so)

  add_executable(bench_formats formats.cpp ggml_layer.cpp kt_layer.cpp quantized_experts.cpp)
  target_link_libraries(bench_formats PRIVATE bench_ggml)

  add_executable(bench_attention attention.cpp ggml_attention.cpp)
  target_link_libraries(bench_attention PRIVATE bench_ggml)
endif()

option(SYMFUSE_BENCH_PEERS "Also build the benchmarks that need oneDNN, OpenBLAS, Open MPI and Highway" ON)
if(NOT SYMFUSE_BENCH_PEERS)
  return()
endif()

include(peers.cmake)

add_library(bench_onednn STATIC onednn.cpp)
target_link_libraries(bench_onednn PUBLIC bench_harness PRIVATE OpenMP::OpenMP_CXX peer_dnnl)

add_executable(bench_moe moe.cpp)
target_link_libraries(bench_moe PRIVATE bench_onednn)

add_library(bench_sweep STATIC sweep.cpp)
target_link_libraries(bench_sweep PUBLIC bench_harness)
target_compile_options(bench_sweep PRIVATE -march=native)  # For writing the inputs.

add_executable(bench_collectives collectives.cpp)
target_link_libraries(bench_collectives PRIVATE bench_sweep peer_mpi)

# scripts/bench.sh installs these too, and scripts/lint.sh their headers.
set(intel ${PROJECT_SOURCE_DIR}/build-intel)
if(EXISTS ${intel}/include)
  add_executable(bench_intel EXCLUDE_FROM_ALL intel.cpp)
  target_include_directories(bench_intel SYSTEM PRIVATE ${intel}/include)
  target_link_libraries(bench_intel PRIVATE bench_sweep -L${intel}/lib -l:libccl.so.1 -lmpi -Wl,-rpath,${intel}/lib)
endif()

add_executable(bench_network network.cpp cipher_and_socket.cpp)
target_link_libraries(bench_network PRIVATE bench_sweep peer_mpi OpenSSL::SSL)

# For clang-tidy; a test builds it with mpicxx.
add_executable(communicator EXCLUDE_FROM_ALL ../examples/mpi/communicator.cpp)
target_link_libraries(communicator PRIVATE symfuse::symfuse peer_mpi)

add_executable(bench_dispatch dispatch.cpp)
target_link_libraries(bench_dispatch PRIVATE bench_harness peer_mpi)
target_compile_options(bench_dispatch PRIVATE -march=native)  # For the peer's loops.

add_executable(bench_matmul matmul.cpp)
target_link_libraries(bench_matmul PRIVATE bench_onednn peer_mpi peer_openblas)
target_compile_options(bench_matmul PRIVATE -march=native)  # For the peer's conversions.

# The module that topk.py loads.
find_package(hwy REQUIRED)
add_library(bench_topk MODULE topk_peers.cpp)
target_link_libraries(bench_topk PRIVATE symfuse::symfuse hwy::hwy_contrib hwy::hwy OpenMP::OpenMP_CXX)
target_compile_definitions(bench_topk PRIVATE HIGHWAY_VERSION="${hwy_VERSION}")
# The loops around VQSort get the same vectors as the sort itself.
target_compile_options(bench_topk PRIVATE -march=native)
# Without it, the headers of Highway 1.0 refuse a CPU with both AVX-512 and AVX-VNNI, such as Zen 5.
target_compile_definitions(bench_topk PRIVATE HWY_WANT_AVX3_DL)

include(openshmem.cmake)
