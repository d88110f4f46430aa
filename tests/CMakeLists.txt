find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
include(GoogleTest)

include_directories(.)
add_compile_options(-O1)  # Most of a test's time is spent compiling it.
if(SYMFUSE_SANITIZE)
  add_compile_definitions(SYMFUSE_SANITIZED)
endif()

# For the tests that reach below the public interface or replace a file: an object of their own wins over the archive's.
add_library(symfuse_archive STATIC $<TARGET_OBJECTS:symfuse_core> $<TARGET_OBJECTS:symfuse_kernels>)
target_link_libraries(symfuse_archive PUBLIC fmt::fmt Threads::Threads PkgConfig::hwloc OpenSSL::SSL)
target_include_directories(symfuse_archive PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)

add_library(test_support STATIC support/jobs.cpp ops/attention_model.cpp ops/moe_model.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(test_support PUBLIC GTest::gmock rapidcheck)

function(add_suite name)
  cmake_parse_arguments(arg "" "PREFIX" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  gtest_discover_tests(${name} TEST_PREFIX "${arg_PREFIX}" NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       PROPERTIES TIMEOUT 300 LABELS ${name})
endfunction()

add_library(kernel_tests OBJECT kernels/attention_kernels_test.cpp kernels/coded_gemm_test.cpp kernels/gemm_test.cpp
                                kernels/row_kernels_test.cpp kernels/topk_kernels_test.cpp)
target_link_libraries(kernel_tests PUBLIC symfuse_archive GTest::gmock)
add_suite(kernels_test SOURCES base/dtype_test.cpp base/resources_test.cpp base/thread_pool_test.cpp
          LIBRARIES kernel_tests)
add_suite(runtime_test
          SOURCES runtime/blame_test.cpp runtime/faults_test.cpp runtime/heap_test.cpp runtime/init_test.cpp
                  runtime/network_test.cpp runtime/one_sided_test.cpp runtime/team_test.cpp
          LIBRARIES test_support symfuse::symfuse)

add_library(operator_tests OBJECT collectives/collectives_test.cpp ops/matmul_test.cpp ops/moe_test.cpp)
target_link_libraries(operator_tests PUBLIC test_support)
add_library(more_operator_tests OBJECT ops/moe_errors_test.cpp ops/route_test.cpp ops/topk_test.cpp)
target_link_libraries(more_operator_tests PUBLIC test_support)
add_library(format_tests OBJECT ops/formats_test.cpp)
target_link_libraries(format_tests PUBLIC test_support)
add_suite(ops_test
          SOURCES collectives/pooled_test.cpp collectives/unchanged_inputs_test.cpp ops/attention_test.cpp
                  ops/dispatch_test.cpp ops/format_errors_test.cpp ops/recurrent_test.cpp ops/interrupt_test.cpp
                  ops/kv_cache_test.cpp ops/linear_test.cpp ops/lockstep_test.cpp ops/slicing_test.cpp
                  ops/unpack_test.cpp
                  ops/traffic_test.cpp
          LIBRARIES operator_tests more_operator_tests format_tests symfuse::symfuse)

add_executable(mixed_team mixed_team.cpp)  # cli/test_hosts.py runs it.
target_link_libraries(mixed_team PRIVATE symfuse::symfuse)

add_library(openmp_program OBJECT EXCLUDE_FROM_ALL cli/openmp.cpp)  # For clang-tidy; cli/test_placement.py builds it.
target_link_libraries(openmp_program PRIVATE symfuse::symfuse)
target_compile_options(openmp_program PRIVATE -fopenmp)

if(SYMFUSE_SANITIZE MATCHES thread)
  # Links planted_race.cpp against a copy of `source` in which `right` has become `wrong`.
  function(plant_race name source right wrong)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${source})
    file(READ ${PROJECT_SOURCE_DIR}/${source} text)
    string(REPLACE "${right}" "${wrong}" text "${text}")
    file(GENERATE OUTPUT ${name}.cpp CONTENT "${text}")
    add_executable(${name} planted_race.cpp ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
    target_link_libraries(${name} PRIVATE test_support symfuse_archive)
    add_test(NAME PlantedRace.${name} COMMAND ${name})
    set_tests_properties(PlantedRace.${name} PROPERTIES PASS_REGULAR_EXPRESSION "ThreadSanitizer: data race"
                         ENVIRONMENT TSAN_OPTIONS=halt_on_error=1 TIMEOUT 60)
  endfunction()
  plant_race(CombineDoesNotWait src/ops/moe/exchange.cpp "rail_.await(Channel::kReturned)" "")
  plant_race(SignalDoesNotRelease src/runtime/transport/shm_transport.cpp "word.fetch_add(value)"
             "word.fetch_add(value, std::memory_order_relaxed)")
endif()

if(NOT SYMFUSE_SANITIZE)
  add_suite(memory_test SOURCES memory_test.cpp LIBRARIES test_support symfuse::symfuse)
  find_package(nlohmann_json 3 REQUIRED)
  add_suite(scaling_test SOURCES attention_scaling_test.cpp scaling_test.cpp
            LIBRARIES test_support symfuse_archive nlohmann_json::nlohmann_json)

  # Of the code that is compiled for one instruction set, nothing may be open for the linker to use elsewhere.
  add_test(NAME InstructionSetsShareNoCode
           COMMAND sh -c "nm -C \"$@\" > symbols.txt && ! grep ' [Ww] ' symbols.txt" sh
                   "$<FILTER:$<TARGET_OBJECTS:symfuse_kernels>;$<TARGET_OBJECTS:symfuse_core>,INCLUDE,(avx2|avx_vnni|avx512|avx512_bf16|amx|neon)\\.cpp>"
           COMMAND_EXPAND_LISTS)

  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(cpu ${PROJECT_SOURCE_DIR}/src/kernels/cpu)
    add_library(emulated_avx512 OBJECT ${cpu}/avx512.cpp ${cpu}/avx512_bf16.cpp ${cpu}/amx.cpp ${cpu}/topk/avx512.cpp
                                       ${cpu}/attention/avx512.cpp kernels/simde/cpu_features.cpp
                                       kernels/simde/tiles.cpp kernels/simde/vectors.cpp)
    target_include_directories(emulated_avx512 BEFORE PRIVATE kernels/simde)
    target_link_libraries(emulated_avx512 PUBLIC symfuse_archive)
    target_compile_definitions(emulated_avx512 PRIVATE SYMFUSE_ROLLED_KERNELS)
    target_compile_options(emulated_avx512 PRIVATE -Wno-ignored-attributes)
    add_executable(avx512_test)
    target_link_libraries(avx512_test PRIVATE emulated_avx512 kernel_tests operator_tests format_tests symfuse_archive
                                              GTest::gmock_main)
    add_test(NAME EmulatedAvx512 COMMAND avx512_test --gtest_filter=-MoeProtocol.*:*/delayed:*BackToBack*)
    set_tests_properties(EmulatedAvx512 PROPERTIES COST 100)  # It takes longest, so it starts first.
  endif()
endif()

add_subdirectory(cuda)

if(SYMFUSE_LLAMA_SOURCE AND SYMFUSE_BUILD_CLI)
  add_subdirectory(llama EXCLUDE_FROM_ALL)  # It needs llama.cpp to have been built.
endif()
