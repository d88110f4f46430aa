# The module that topk.py loads.

find_package(OpenMP REQUIRED)
pkg_check_modules(highway REQUIRED IMPORTED_TARGET libhwy-contrib libhwy)

add_library(bench_topk MODULE ${CMAKE_CURRENT_LIST_DIR}/topk_peers.cpp)
target_link_libraries(bench_topk PRIVATE symfuse::symfuse PkgConfig::highway OpenMP::OpenMP_CXX)
# The loops around VQSort get the same vectors as the sort itself.
target_compile_options(bench_topk PRIVATE -march=native)
