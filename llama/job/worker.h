#pragma once

namespace symfuse::llama {

// What `symfuse llama` tells the back end in the program that it starts. Without them, that is a job of one PE.

inline constexpr const char* kPesVariable = "SYMFUSE_LLAMA_PES";
inline constexpr const char* kLocalPesVariable = "SYMFUSE_LLAMA_LOCAL_PES";
/// The `symfuse` program, for the back end to start the workers of its host with.
inline constexpr const char* kProgramVariable = "SYMFUSE_LLAMA_PROGRAM";
/// And what it tells those: its process id. They stop waiting for it to join if it has ended.
inline constexpr const char* kLeaderVariable = "SYMFUSE_LLAMA_LEADER";

/// Joins the job that the environment describes, and carries out PE 0's orders until that has ended.
void work();

}  // namespace symfuse::llama
