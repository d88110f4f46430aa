find_package(nlohmann_json 3 REQUIRED)
find_package(OpenMP REQUIRED)
# oneDNN's own CMake package asks for OpenCL's headers, which its CPU half does not need.
find_library(DNNL_LIBRARY dnnl REQUIRED)

add_library(bench_harness STATIC bandwidth.cpp harness.cpp onednn.cpp)
target_link_libraries(bench_harness PUBLIC symfuse::symfuse
                                    PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX ${DNNL_LIBRARY})

add_executable(bench_moe moe.cpp)
target_link_libraries(bench_moe PRIVATE bench_harness)
