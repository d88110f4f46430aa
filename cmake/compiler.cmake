# Flags for everything that this project compiles. None of them reaches a program that uses it.

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

option(SYMFUSE_UNITY "Compile the files of a folder together, which is several times faster" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A multiply-add that the compiler fused in one loop and not in another would change bits with the shape.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wno-psabi)
if(SYMFUSE_WERROR)
  add_compile_options(-Werror)
endif()

if(SYMFUSE_SANITIZE)
  add_compile_options(-fsanitize=${SYMFUSE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${SYMFUSE_SANITIZE})
  add_compile_definitions(_GLIBCXX_ASSERTIONS SYMFUSE_ROLLED_KERNELS)
  if(SYMFUSE_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    add_compile_options(-Wno-tsan)  # fence() and quiet() use fences, which it ignores; the protocols do not.
  endif()
endif()
