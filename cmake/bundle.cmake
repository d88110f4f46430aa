# Runs when a wheel's binaries have been installed, and makes them independent of the machine that built them.
# python/wheel.cmake sets `patchelf`, `portable`, `built_library` and `extension`.

cmake_minimum_required(VERSION 3.25)
set(package ${CMAKE_INSTALL_PREFIX})
set(lib ${package}/lib)
# What every Linux has, and what the wheel has already.
set(at_hand "^ld-|^lib(c|m|dl|rt|pthread|atomic|gcc_s|stdc\\+\\+(-symfuse)?)\\.so")

function(patch)
  execute_process(COMMAND ${patchelf} ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# RUNPATH would hide the interpreter's own RPATH, by which conda's Python finds its newer libgcc_s.
function(search_in folder)
  patch(--force-rpath --set-rpath ${folder} ${ARGN})
endfunction()

# The loader knows a library by its name alone. As libhwloc.so.15, ours would be handed to an MPI that wants a newer one.
function(carry_dependencies)
  # GET_RUNTIME_DEPENDENCIES would take the system's hwloc for the one that conda's compiler linked.
  execute_process(COMMAND ldd ${built_library} OUTPUT_VARIABLE needed COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^\t]+ => [^\n]+" needed ${needed})
  list(FILTER needed EXCLUDE REGEX ${at_hand})
  foreach(line IN LISTS needed)
    string(REGEX REPLACE " => .*" "" name ${line})
    string(REGEX REPLACE ".* => | \\(0x.*" "" library ${line})
    string(REPLACE .so -symfuse.so private_name ${name})
    file(REAL_PATH ${library} file)
    file(INSTALL ${file} DESTINATION ${lib} RENAME ${private_name} TYPE PROGRAM)
    patch(--set-soname ${private_name} ${lib}/${private_name})
    list(APPEND copies ${lib}/${private_name})
    list(APPEND renames --replace-needed ${name} ${private_name})
  endforeach()
  foreach(binary IN LISTS copies ITEMS ${lib}/libsymfuse.so)
    patch(${renames} ${binary})
    search_in($ORIGIN ${binary})
  endforeach()
endfunction()

# Moves the names of a module's system libraries into a list beside it, which src/base/module.cpp loads before it.
function(defer_dependencies module)
  execute_process(COMMAND ${patchelf} --print-needed ${module} OUTPUT_VARIABLE needed COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^\n]+" needed ${needed})
  list(FILTER needed EXCLUDE REGEX ${at_hand})
  foreach(name IN LISTS needed)
    patch(--remove-needed ${name} ${module})
    file(APPEND ${module}.needs "${name}\n")
  endforeach()
  search_in($ORIGIN ${module})
endfunction()

carry_dependencies()
search_in($ORIGIN ${lib}/libstdc++-symfuse.so)
search_in($ORIGIN/lib ${package}/${extension})
search_in($ORIGIN/../lib ${package}/bin/symfuse)
if(portable)
  file(GLOB modules ${lib}/libsymfuse-*.so)
  foreach(module IN LISTS modules)
    defer_dependencies(${module})
  endforeach()
endif()
