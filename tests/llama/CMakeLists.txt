set(SYMFUSE_LLAMA_BINARIES ${PROJECT_SOURCE_DIR}/build-llama/bin CACHE PATH "llama.cpp's shared libraries, for the tests")
cmake_path(ABSOLUTE_PATH SYMFUSE_LLAMA_SOURCE BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE source)

add_executable(llama_logits logits.cpp)
target_include_directories(llama_logits SYSTEM PRIVATE ${source}/include ${source}/ggml/include)
target_link_libraries(llama_logits PRIVATE ${SYMFUSE_LLAMA_BINARIES}/libllama.so ${SYMFUSE_LLAMA_BINARIES}/libggml.so
                                           ${SYMFUSE_LLAMA_BINARIES}/libggml-base.so Threads::Threads)

add_library(ggml-paced MODULE paced_gpu.cpp)
target_include_directories(ggml-paced SYSTEM PRIVATE ${source}/ggml/include ${source}/ggml/src)
target_link_options(ggml-paced PRIVATE LINKER:-z,nodelete)

# These sources have ggml's interface 2, and the same structures as conda-forge's build 9222.
if(EXISTS ${PROJECT_SOURCE_DIR}/build-ggml-source-2/ggml)
  symfuse_add_ggml_backend(ggml-symfuse-conda ${PROJECT_SOURCE_DIR}/build-ggml-source-2 0.12.0)
endif()
