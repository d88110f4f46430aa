#pragma once

// What `symfuse llama` tells the program that it starts. Without them, the back end runs a job of one PE.

namespace symfuse::llama {

inline constexpr const char* kBackendVariable = "SYMFUSE_LLAMA_BACKEND";
inline constexpr const char* kPesVariable = "SYMFUSE_LLAMA_PES";
inline constexpr const char* kLocalPesVariable = "SYMFUSE_LLAMA_LOCAL_PES";
/// The words of the `symfuse llama` command up to the program, each ending in a newline. The first is its own path.
inline constexpr const char* kCommandVariable = "SYMFUSE_LLAMA_COMMAND";

/// For each variable NAME that the program's children must not inherit as it is, there is one with this prefix and
/// NAME. It holds the user's own "NAME=value", or nothing if NAME is to be removed.
inline constexpr const char* kUndoPrefix = "SYMFUSE_LLAMA_UNDO_";

inline constexpr const char* kTokenVariable = "SYMFUSE_TOKEN";

/// What the back end tells the workers that it starts: its process id.
inline constexpr const char* kLeaderVariable = "SYMFUSE_LLAMA_LEADER";

}  // namespace symfuse::llama
