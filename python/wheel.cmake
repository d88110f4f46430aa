# What a wheel holds beside the Python sources: the extension module, bin/symfuse, and in lib/ the library, its modules
# and what it needs beyond the C library. UCX, PMIx and CUDA stay the system's, since they have to match its drivers.

option(SYMFUSE_PORTABLE_WHEEL "Have the modules find UCX, PMIx and CUDA at run time, as manylinux demands" OFF)
find_program(PATCHELF patchelf REQUIRED)

get_target_property(modules symfuse MANUALLY_ADDED_DEPENDENCIES)
if(NOT modules)
  set(modules "")
endif()

include(${PROJECT_SOURCE_DIR}/cmake/private_runtime.cmake)
symfuse_use_private_runtime(symfuse symfuse_cli symfuse_python ${modules})

# A wheel cannot hold symbolic links, so each library is one file, under the name that the loader asks for.
set_property(TARGET symfuse PROPERTY VERSION)
set_property(TARGET symfuse PROPERTY SOVERSION)

install(TARGETS symfuse_python LIBRARY DESTINATION . COMPONENT wheel)
install(TARGETS symfuse_cli RUNTIME DESTINATION bin COMPONENT wheel)
install(TARGETS symfuse symfuse_runtime ${modules} LIBRARY DESTINATION lib COMPONENT wheel)
install(CODE "set(patchelf [[${PATCHELF}]])
              set(portable ${SYMFUSE_PORTABLE_WHEEL})
              set(built_library [[$<TARGET_FILE:symfuse>]])
              set(extension $<TARGET_FILE_NAME:symfuse_python>)" COMPONENT wheel)
install(SCRIPT ${PROJECT_SOURCE_DIR}/cmake/bundle.cmake COMPONENT wheel)
