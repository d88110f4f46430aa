# A project of its own, since libFuzzer needs Clang: scripts/test.sh fuzz builds and runs it.

cmake_minimum_required(VERSION 3.25)
project(symfuse_fuzz LANGUAGES CXX)
find_package(fmt 9 REQUIRED)
find_package(OpenSSL 3 REQUIRED)

set(src ${CMAKE_CURRENT_LIST_DIR}/../../src)
set(sources bootstrap/frames bootstrap/url error_record sockets/keys sockets/tcp sockets/this_host sockets/tls)
list(TRANSFORM sources REPLACE ".+" "${src}/runtime/\\0.cpp")
add_executable(rendezvous_fuzzer rendezvous_fuzzer.cpp ${sources} ${src}/base/errors.cpp)
target_include_directories(rendezvous_fuzzer PRIVATE ${src} ${src}/../include)
target_compile_features(rendezvous_fuzzer PRIVATE cxx_std_20)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(rendezvous_fuzzer PRIVATE -O1 -g1 ${sanitizers})
target_link_options(rendezvous_fuzzer PRIVATE ${sanitizers})
target_link_libraries(rendezvous_fuzzer PRIVATE fmt::fmt OpenSSL::SSL)
