find_package(nlohmann_json 3 REQUIRED)
find_path(ASIO_INCLUDE_DIR asio.hpp REQUIRED)
include(kernels/kernels.cmake)

add_library(symfuse_core OBJECT
  base/affinity.cpp
  base/ancestors.cpp
  base/handover.cpp
  base/launchers.cpp
  base/module.cpp
  base/openmp.cpp
  base/partition.cpp
  base/settings.cpp
  base/topology.cpp
  base/trace_file.cpp
  runtime/bootstrap/bootstrap.cpp
  runtime/bootstrap/bootstrap_choice.cpp
  runtime/bootstrap/frames.cpp
  runtime/bootstrap/rendezvous.cpp
  runtime/bootstrap/torch_store.cpp
  runtime/bootstrap/url.cpp
  runtime/collective.cpp
  runtime/copy_engine.cpp
  runtime/error_record.cpp
  runtime/group.cpp
  runtime/heap.cpp
  runtime/info.cpp
  runtime/init.cpp
  runtime/inquiry.cpp
  runtime/job.cpp
  runtime/mailbox.cpp
  runtime/one_sided.cpp
  runtime/run_threads.cpp
  runtime/signature.cpp
  runtime/sockets/door.cpp
  runtime/sockets/keys.cpp
  runtime/sockets/tcp.cpp
  runtime/sockets/this_host.cpp
  runtime/sockets/tls.cpp
  runtime/team.cpp
  runtime/threads.cpp
  runtime/transport/board.cpp
  runtime/transport/delayed_transport.cpp
  runtime/transport/hosts.cpp
  runtime/transport/network/inbox.cpp
  runtime/transport/network/lane.cpp
  runtime/transport/network/lane_thread.cpp
  runtime/transport/network/network.cpp
  runtime/transport/network/network_transport.cpp
  runtime/transport/network/outbox.cpp
  runtime/transport/network/own_address.cpp
  runtime/transport/network/tls_mesh.cpp
  runtime/transport/network/tls_wire.cpp
  runtime/transport/network/ucx_loader.cpp
  runtime/transport/network/wire_choice.cpp
  runtime/transport/segment.cpp
  runtime/transport/shared_memory.cpp
  runtime/transport/shm_transport.cpp
  runtime/window.cpp
  collectives/arguments.cpp
  collectives/copies.cpp
  collectives/fetcher.cpp
  collectives/gatherer.cpp
  collectives/mover.cpp
  collectives/pooled.cpp
  collectives/reductions.cpp
  collectives/relay.cpp
  collectives/stager.cpp
  ops/attention/attention.cpp
  ops/attention/check.cpp
  ops/attention/exchange.cpp
  ops/attention/kv_cache.cpp
  ops/attention/kv_store.cpp
  ops/attention/kv_transfer.cpp
  ops/attention/plan.cpp
  ops/attention/run.cpp
  ops/checks.cpp
  ops/recurrent.cpp
  ops/linear/forward.cpp
  ops/linear/layer.cpp
  ops/matmul/gather.cpp
  ops/matmul/matmul.cpp
  ops/matmul/operands.cpp
  ops/matmul/product.cpp
  ops/matmul/reduce.cpp
  ops/moe/check.cpp
  ops/moe/cpu_backend.cpp
  ops/moe/dispatcher.cpp
  ops/moe/exchange.cpp
  ops/moe/experts.cpp
  ops/moe/forward.cpp
  ops/moe/grouped.cpp
  ops/moe/layer.cpp
  ops/moe/placement.cpp
  ops/moe/projections.cpp
  ops/moe/quota.cpp
  ops/moe/rounds.cpp
  ops/moe/routing_plan.cpp
  ops/moe/schedule.cpp
  ops/moe/tokens.cpp
  ops/moe/waves.cpp
  ops/slicing/batches.cpp
  ops/slicing/lanes.cpp
  ops/slicing/slices.cpp
  ops/topk/check.cpp
  ops/topk/executor.cpp
  ops/topk/route.cpp
  ops/topk/segments.cpp
  ops/topk/topk.cpp)
target_link_libraries(symfuse_core PUBLIC symfuse_kernels PkgConfig::hwloc OpenSSL::SSL ${CMAKE_DL_LIBS}
                                   PRIVATE nlohmann_json::nlohmann_json)
target_include_directories(symfuse_core SYSTEM PRIVATE ${ASIO_INCLUDE_DIR})
set_source_files_properties(runtime/info.cpp PROPERTIES COMPILE_DEFINITIONS SYMFUSE_VERSION="${PROJECT_VERSION}")

# Headers are most of the time that these small files take, so each folder compiles as one. Tests replace the two that
# stay apart.
set_target_properties(symfuse_core PROPERTIES UNITY_BUILD ${SYMFUSE_UNITY} UNITY_BUILD_MODE GROUP)
get_target_property(sources symfuse_core SOURCES)
list(REMOVE_ITEM sources ops/moe/exchange.cpp runtime/transport/shm_transport.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()

add_library(symfuse SHARED)
add_library(symfuse::symfuse ALIAS symfuse)
target_link_libraries(symfuse PRIVATE symfuse_core symfuse_kernels)
target_include_directories(symfuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(symfuse PRIVATE LINKER:-Bsymbolic-functions)
target_compile_features(symfuse PUBLIC cxx_std_20)
# Releases keep source compatibility, not the ABI.
set_target_properties(symfuse PROPERTIES VERSION ${PROJECT_VERSION}
                                         SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# CMake leaves out the folders inside the checkout, where scripts/wheel.sh has its hwloc.
set(hwloc_folders ${hwloc_LIBRARY_DIRS})
list(REMOVE_ITEM hwloc_folders ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
set_property(TARGET symfuse APPEND PROPERTY INSTALL_RPATH ${hwloc_folders})

include(gpu.cmake)
if(TARGET symfuse_cuda)  # The toolkit may be inside the checkout too.
  set_property(TARGET symfuse_cuda APPEND PROPERTY INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
endif()

# Without these, a job cannot use RDMA, or mpirun's and srun's bootstrap, and its error says so.
pkg_check_modules(ucx QUIET IMPORTED_TARGET ucx>=1.13)
if(ucx_FOUND)
  symfuse_add_module(ucx SOURCES runtime/transport/network/ucx_wire.cpp LIBRARIES PkgConfig::ucx)
endif()
pkg_check_modules(pmix QUIET IMPORTED_TARGET pmix>=3)
if(pmix_FOUND)
  symfuse_add_module(pmix SOURCES runtime/bootstrap/pmix.cpp LIBRARIES PkgConfig::pmix)
endif()
