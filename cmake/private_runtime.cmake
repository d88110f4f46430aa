# Defines symfuse_runtime: the compiler's libstdc++, as a shared library that no one else in a process can meet.
#
# A process has one libstdc++.so.6, whichever is asked for first, and that may be too old for us or for PyTorch. A static
# copy in each of our binaries would not do either: each would count the exceptions in flight by itself, and a team that
# is destroyed asks for that count. So ours share one copy, with a name and a symbol version of its own. The unwinder,
# libgcc_s, stays the process's, since an exception or a thread's exit may cross anyone's frames.

set(runtime_object ${CMAKE_CURRENT_BINARY_DIR}/libstdc++.o)
set(runtime_version ${CMAKE_CURRENT_BINARY_DIR}/libstdc++.version)
file(CONFIGURE OUTPUT ${runtime_version} CONTENT "SYMFUSE_CXX { global: *; };\n")

# The loader merges "unique" symbols, such as the ids of locale facets, whatever their versions. Weak ones stay apart.
add_custom_command(OUTPUT ${runtime_object} DEPENDS ${CMAKE_CXX_COMPILER} VERBATIM
                   COMMAND ${CMAKE_CXX_COMPILER} -r -nostdlib -Wl,--whole-archive -l:libstdc++.a -o ${runtime_object}
                   COMMAND ${CMAKE_OBJCOPY} --wildcard --weaken-symbol=_Z* ${runtime_object})

add_library(symfuse_runtime SHARED ${runtime_object})
set_target_properties(symfuse_runtime PROPERTIES OUTPUT_NAME stdc++-symfuse LINKER_LANGUAGE CXX)
target_link_libraries(symfuse_runtime PRIVATE Threads::Threads)
target_link_options(symfuse_runtime PRIVATE -static-libstdc++ LINKER:--version-script=${runtime_version})

# libfmt.so would bring libstdc++.so.6 back. With this nothing calls it, and the linker leaves it out.
set_property(TARGET fmt::fmt PROPERTY INTERFACE_COMPILE_DEFINITIONS FMT_HEADER_ONLY)

function(symfuse_use_private_runtime)
  foreach(target IN LISTS ARGN)
    target_link_libraries(${target} PRIVATE symfuse_runtime)
    # The archive comes last and so adds nothing. The templates that a binary instantiates stay its own.
    target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--as-needed,-Bsymbolic-functions)
  endforeach()
endfunction()
