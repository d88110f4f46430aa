#include "raw_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <system_error>

#include "usage_error.h"

namespace symfuse::cli {

namespace fs = std::filesystem;

bool RawFile::exists() const {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

void RawFile::check() const {
  const int64_t expected = bytes_of(type, shape);
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(path, error));
  if (error) throw UsageError("cannot read {}: {}", path.string(), error.message());
  if (size != expected) throw UsageError("{} has {} bytes, but the flags imply {}", path.string(), size, expected);
}

Array RawFile::read() const {
  check();
  Array array(type, shape);
  if (!std::ifstream(path, std::ios::binary).read(array.data<char>(), std::ssize(array.bytes()))) {
    throw UsageError("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  }
  return array;
}

void prepare_output_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK | X_OK) != 0) error = {errno, std::generic_category()};
  if (error) throw UsageError("cannot write to {}: {}", folder.string(), error.message());
}

void write_whole(const fs::path& path, std::span<const std::byte> bytes) {
  // Where the file system allows it, the data has no name until it is complete, so a kill leaves nothing behind.
  const std::string draft = fmt::format("{}.{}.part", path.string(), ::getpid());
  const int unnamed = ::open(path.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  const int fd = unnamed >= 0 ? unnamed : ::open(draft.c_str(), O_CREAT | O_TRUNC | O_WRONLY | O_CLOEXEC, 0666);
  bool ok = fd >= 0;
  while (ok && !bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    ok = written > 0;
    if (ok) bytes = bytes.subspan(written);
  }
  ok = ok && ::fdatasync(fd) == 0;
  if (ok && unnamed >= 0) {
    ok = ::linkat(AT_FDCWD, fmt::format("/proc/self/fd/{}", fd).c_str(), AT_FDCWD, draft.c_str(), AT_SYMLINK_FOLLOW) ==
         0;
  }
  ok = ok && std::rename(draft.c_str(), path.c_str()) == 0;
  const int error = errno;
  if (fd >= 0) ::close(fd);
  if (ok) return;
  ::unlink(draft.c_str());
  throw std::system_error(error, std::generic_category(), fmt::format("cannot write {}", path.string()));
}

}  // namespace symfuse::cli
