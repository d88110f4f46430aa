# The targets peer_dnnl, peer_mpi and peer_openblas: the current releases, if scripts/bench.sh has installed them, or
# else the system's.

set(current_peers ${PROJECT_SOURCE_DIR}/build-peers)
foreach(peer dnnl mpi openblas)
  add_library(peer_${peer} INTERFACE)
  if(EXISTS ${current_peers}/installed)
    target_include_directories(peer_${peer} SYSTEM INTERFACE ${current_peers}/include)
    # As flags, since their newer C++ and OpenMP runtimes are meant to hide the system's.
    target_link_libraries(peer_${peer} INTERFACE -L${current_peers}/lib -l${peer} -Wl,-rpath,${current_peers}/lib)
  endif()
endforeach()
target_compile_definitions(peer_mpi INTERFACE OMPI_SKIP_MPICXX)

if(NOT EXISTS ${current_peers}/installed)
  # oneDNN's own CMake package asks for OpenCL's headers, which its CPU half does not need.
  find_library(DNNL_LIBRARY dnnl REQUIRED)
  find_package(MPI REQUIRED COMPONENTS CXX)
  pkg_check_modules(openblas REQUIRED IMPORTED_TARGET openblas)
  target_link_libraries(peer_dnnl INTERFACE ${DNNL_LIBRARY})
  target_link_libraries(peer_mpi INTERFACE MPI::MPI_CXX)
  target_link_libraries(peer_openblas INTERFACE PkgConfig::openblas)
endif()
