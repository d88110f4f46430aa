#pragma once

#include <sys/types.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>

#include "base/arithmetic.h"
#include "base/file_descriptor.h"
#include "runtime/bootstrap/bootstrap.h"

namespace symfuse::detail {

/// Maps files. PEs that are threads of one process use one `Mapper`, and so see a file at one address, which
/// ThreadSanitizer needs to connect their accesses.
class Mapper {
 public:
  std::shared_ptr<std::byte> map(const FileDescriptor& file, int64_t bytes);

 private:
  std::mutex mutex_;
  std::map<ino_t, std::weak_ptr<std::byte>> mapped_;
};

/// A zeroed slice for each member, side by side in one mapping.
struct SharedSlices {
  std::shared_ptr<std::byte> mapping;
  int64_t stride = 0;

  std::byte* slice(int64_t member) const { return mapping.get() + member * stride; }
};

/// Creates memory that `members`, which are ranks of `peers`, share. Each commits its own slice, so the pages are on
/// its NUMA node and a shortage is an error here and not a signal later. All of `peers` take part; disjoint sets of
/// members are served at once, and a caller with no members gets nothing.
///
/// The memory is a memfd, handed over a Unix socket to processes of the same user: there is no file to leak, and the
/// size of /dev/shm does not matter.
SharedSlices share_memory(Bootstrap& peers, std::span<const int> members, int64_t bytes, std::string_view purpose,
                          Mapper& mapper);

}  // namespace symfuse::detail
