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

/// What is known of some bytes that llama.cpp hands over.
struct Origin {
  bool is_mapped = false;      ///< They are the pages of a file, and no buffer that it has been read into.
  std::optional<InFile> file;  ///< None if that has lost its name, too.
};

class ModelFiles {
 public:
  Origin find(const std::byte* data);

  /// llama.cpp has mapped a file, and would have read all of it first.
  void note_unread(Span mapping);
  /// After a mapped tensor has been packed.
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
  std::optional<MappedFile> last_;  ///< A process with a large model has thousands of mappings to search.
  std::vector<Span> unread_;
  std::vector<Span> packed_;
};

/// The process's only one.
ModelFiles& model_files();

}  // namespace symfuse::llama
