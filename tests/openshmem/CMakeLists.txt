enable_language(C)
set(CMAKE_C_STANDARD 11)

set(chapters active_sets atomics collectives contexts globals locks memory reductions rma setup signals teams threads
             waits)
list(LENGTH chapters count)
list(TRANSFORM chapters REPLACE ".+" "chapters/\\0.c")
add_executable(openshmem_test chapters/main.c ${chapters})
target_compile_options(openshmem_test PRIVATE -O0)  # With every type, -O1 takes three times as long.
target_link_libraries(openshmem_test PRIVATE symfuse::shmem Threads::Threads)

foreach(transport shm tls delayed)
  foreach(pes 1 2 3 8)
    set(neighbours $<IF:$<STREQUAL:${transport},shm>,${pes},1>)
    add_test(NAME OpenShmem.${pes}/${transport} COMMAND symfuse_cli run -np ${pes} $<TARGET_FILE:openshmem_test>)
    set_tests_properties(OpenShmem.${pes}/${transport} PROPERTIES TIMEOUT 300
                         ENVIRONMENT "SYMFUSE_TRANSPORT=${transport};EXPECTED_SHARED_PES=${neighbours}"
                         PASS_REGULAR_EXPRESSION "${count} chapters passed" FAIL_REGULAR_EXPRESSION "symfuse: ")
  endforeach()
endforeach()

# For clang-tidy; the tests in Python build these against the installed package.
add_library(openshmem_programs OBJECT EXCLUDE_FROM_ALL programs/early_thread.c programs/endings.c programs/old_style.c
                                                   programs/overloads.cpp)
target_link_libraries(openshmem_programs PRIVATE symfuse::shmem)
