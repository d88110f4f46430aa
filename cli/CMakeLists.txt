find_package(CLI11 2.1 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

add_executable(symfuse_cli
  options.cpp
  allgather_command.cpp
  array.cpp
  attention_command.cpp
  info_command.cpp
  launcher.cpp
  llama_command.cpp
  main.cpp
  obituary.cpp
  raw_files.cpp
  report.cpp
  run_command.cpp
  topk_command.cpp
  workload.cpp
  compat/moe_files.cpp
  compat/spellings.cpp
  compat/matmul_files.cpp
  matmul/command.cpp
  matmul/shapes.cpp
  matmul/verify.cpp
  moe/command.cpp
  moe/formats.cpp
  moe/inputs.cpp
  moe/shared_experts.cpp
  moe/verify.cpp)
set_target_properties(symfuse_cli PROPERTIES OUTPUT_NAME symfuse)
target_include_directories(symfuse_cli PRIVATE .)
target_link_libraries(symfuse_cli PRIVATE symfuse::symfuse symfuse_llama_job CLI11::CLI11 fmt::fmt
                                          nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
# Optimizing the parsers and the JSON writer would only lengthen the first build.
set_source_files_properties(options.cpp info_command.cpp report.cpp matmul/shapes.cpp PROPERTIES COMPILE_OPTIONS -O0)
