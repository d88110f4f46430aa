target_sources(symfuse_core PRIVATE ../runtime/port.cpp)

# A library of its own, so that libsymfuse can share a process with another OpenSHMEM.
add_library(symfuse_shmem SHARED
  ../base/errors.cpp
  active_sets.cpp
  address_space.cpp
  atomics.cpp
  collectives.cpp
  ending.cpp
  environment.cpp
  globals.cpp
  heap.cpp
  held_writes.cpp
  locks.cpp
  memory.cpp
  reductions.cpp
  rma.cpp
  setup.cpp
  teams.cpp
  waits.cpp)
add_library(symfuse::shmem ALIAS symfuse_shmem)
target_compile_definitions(symfuse_shmem PRIVATE SYMFUSE_BUILDING_SHMEM)
target_link_libraries(symfuse_shmem PRIVATE symfuse fmt::fmt Threads::Threads)
target_include_directories(symfuse_shmem PRIVATE ..
                           INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/symfuse/openshmem>
                                     $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/symfuse/openshmem>)
target_link_options(symfuse_shmem PRIVATE LINKER:-z,nodelete)  # Its handlers for exit, fork and faults outlive a dlclose.
set_target_properties(symfuse_shmem PROPERTIES OUTPUT_NAME symfuse-shmem EXPORT_NAME shmem INSTALL_RPATH $ORIGIN
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
# Most of each file's time to compile and to lint goes to the same headers.
set_target_properties(symfuse_shmem PROPERTIES UNITY_BUILD ${SYMFUSE_UNITY} UNITY_BUILD_BATCH_SIZE 0)

# scripts/run.sh builds only the program, and its build folder can be installed too.
install(CODE "if(NOT EXISTS \"$<TARGET_FILE:symfuse_shmem>\")
  execute_process(COMMAND \"${CMAKE_COMMAND}\" --build \"${PROJECT_BINARY_DIR}\" --target symfuse_shmem)
endif()")
install(TARGETS symfuse_shmem EXPORT symfuse)

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(symfuse-shmem.pc.in symfuse-shmem.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/symfuse-shmem.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
