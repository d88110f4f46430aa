# A project of its own, since libFuzzer needs Clang: scripts/test.sh fuzz builds and runs it.

cmake_minimum_required(VERSION 3.25)
project(symfuse_fuzz LANGUAGES CXX)
find_package(fmt 9 REQUIRED)
find_package(OpenSSL 3 REQUIRED)

set(src ${CMAKE_CURRENT_LIST_DIR}/../../src)
set(sources bootstrap/bootstrap bootstrap/frames bootstrap/torch_store bootstrap/url error_record sockets/keys sockets/tcp
            sockets/this_host sockets/tls)
list(TRANSFORM sources REPLACE ".+" "${src}/runtime/\\0.cpp")
add_library(parsers STATIC ${sources} ${src}/base/errors.cpp)
target_include_directories(parsers PUBLIC ${src} ${src}/../include)
target_compile_features(parsers PUBLIC cxx_std_20)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(parsers PUBLIC -O1 -g1 ${sanitizers})
target_link_options(parsers PUBLIC ${sanitizers})
target_link_libraries(parsers PUBLIC fmt::fmt OpenSSL::SSL)

foreach(fuzzer IN ITEMS rendezvous_fuzzer store_fuzzer)
  add_executable(${fuzzer} ${fuzzer}.cpp)
  target_link_libraries(${fuzzer} PRIVATE parsers)
endforeach()
