# The workers are part of the symfuse program, and need no llama.cpp.
add_library(symfuse_llama_job STATIC job/arrays.cpp job/bound_plan.cpp job/cache_access.cpp job/caches.cpp
            job/courier.cpp job/file_window.cpp job/heartbeat.cpp job/mirrors.cpp job/model_shard.cpp
            job/node_kernels.cpp job/private_rendezvous.cpp job/products.cpp job/recurrence.cpp
            job/program_settings.cpp job/weights.cpp job/worker.cpp)
target_include_directories(symfuse_llama_job PUBLIC .)
target_link_libraries(symfuse_llama_job PUBLIC symfuse::symfuse fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})

if(NOT SYMFUSE_LLAMA_SOURCE)
  return()
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(symfuse_llama_leader STATIC job/leader.cpp job/start.cpp job/watchdog.cpp)
target_link_libraries(symfuse_llama_leader PUBLIC symfuse_llama_job OpenMP::OpenMP_CXX)

# Defines `target`, lib<target>.so, for the llama.cpp in `source`. It links no ggml, and finds the program's. `version`
# is the one that it accepts, or empty for that of the sources.
function(symfuse_add_ggml_backend target source version)
  cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  if(NOT EXISTS ${source}/ggml/src/ggml-backend-impl.h)
    message(FATAL_ERROR "${source} is not llama.cpp's sources: it has no ggml/src/ggml-backend-impl.h")
  endif()
  if(NOT version)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source}/ggml/CMakeLists.txt)
    file(STRINGS ${source}/ggml/CMakeLists.txt version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
    list(TRANSFORM version REPLACE "[^0-9]" "")
    list(JOIN version . version)
  endif()
  set(files attention_nodes.cpp buffer.cpp cache_files.cpp cache_layer.cpp cells.cpp claims.cpp compiler.cpp
            recurrent_nodes.cpp ggml_kernels.cpp model_files.cpp moe_block.cpp packed_tensor.cpp plan_builder.cpp
            registry.cpp resident.cpp runner.cpp selection.cpp siblings.cpp token_axes.cpp gpu/arrivals.cpp
            gpu/devices.cpp gpu/feeder.cpp gpu/load.cpp gpu/rounds.cpp gpu/routes.cpp gpu/schedule.cpp gpu/sharer.cpp)
  list(TRANSFORM files PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/backend/)
  add_library(${target} MODULE ${files})
  target_include_directories(${target} SYSTEM PRIVATE ${source}/ggml/include ${source}/ggml/src)
  target_compile_definitions(${target} PRIVATE SYMFUSE_GGML_VERSION="${version}")
  target_link_libraries(${target} PRIVATE symfuse_llama_leader)
  target_link_options(${target} PRIVATE LINKER:-z,lazy LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN)
endfunction()

symfuse_add_ggml_backend(ggml-symfuse ${SYMFUSE_LLAMA_SOURCE} "${SYMFUSE_GGML_VERSION}")

add_library(ggml-symfuse-preload MODULE preload.cpp)
target_link_libraries(ggml-symfuse-preload PRIVATE ${CMAKE_DL_LIBS})
target_link_options(ggml-symfuse-preload PRIVATE LINKER:--as-needed)
add_dependencies(ggml-symfuse ggml-symfuse-preload symfuse_cli)

install(TARGETS ggml-symfuse ggml-symfuse-preload LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
