#pragma once

// llama.cpp hands a back end only the address of each tensor's bytes. This finds the file behind it, so that the PEs
// can read the tensor by themselves.

#include <mutex>
#include <optional>
#include <string>

#include "job/orders.h"

namespace symfuse::llama {

struct InFile {
  std::string path;
  FilePlace place;
};

class ModelFiles {
 public:
  /// None if llama.cpp has read the bytes into a buffer, or if the file has lost its name.
  std::optional<InFile> find(const std::byte* data);

  /// After a tensor in a file has been packed.
  void note_packed(Span tensor);

  /// After loading. llama.cpp multiplies or looks up the other tensors where it has mapped them, so this reads those.
  void read_the_rest();

 private:
  /// A line of /proc/self/maps.
  struct MappedFile {
    Span span;
    int64_t offset;
    std::uint64_t inode;
    std::string path;
  };

  static std::vector<MappedFile> mapped_files();

  std::mutex mutex_;
  /// The last is tried first, since a process with a large model has thousands of mappings to search.
  std::vector<MappedFile> used_;
  std::vector<Span> packed_;
};

/// The process's only one.
ModelFiles& model_files();

}  // namespace symfuse::llama
