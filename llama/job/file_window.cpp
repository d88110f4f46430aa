#include "job/file_window.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "job/blocked_signals.h"
#include "job/mirrors.h"

namespace symfuse::llama {
namespace {

/// A huge page. With the advice to use those, the system reads a whole one as soon as it is asked for a byte.
constexpr int64_t kPieceBytes = 2 << 20;

constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, since Linux 5.14. Older headers lack it.

template <class Visit>
void for_each_piece(Span whole, Visit visit) {
  for (int64_t done = 0; done < whole.bytes; done += kPieceBytes)
    visit(Span{whole.first + done, std::min(kPieceBytes, whole.bytes - done)});
}

}  // namespace

void read_pages(Span part) {
  const Address first = page_of(part.first);
  ::madvise(reinterpret_cast<void*>(first), part.end() - first, kPopulateRead);
}

std::unique_ptr<FileWindow> FileWindow::open(const std::string& path, const FilePlace& place, int64_t bytes) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return nullptr;
  struct stat status {};
  const bool is_same = ::fstat(file, &status) == 0 && status.st_dev == place.device && status.st_ino == place.inode;
  const int64_t before = place.offset % ::getpagesize();
  void* const first =
      is_same ? ::mmap(nullptr, before + bytes, PROT_READ, MAP_SHARED, file, place.offset - before) : MAP_FAILED;
  ::close(file);
  if (first == MAP_FAILED) return nullptr;
  ::madvise(first, before + bytes, MADV_HUGEPAGE);
  return std::unique_ptr<FileWindow>(
      new FileWindow({reinterpret_cast<Address>(first), before + bytes}, static_cast<std::byte*>(first) + before));
}

void FileWindow::read_ahead(Runs runs) {
  if (mapping_.bytes <= 2 * kPieceBytes) return;  // The first touch reads that much.
  const BlockedSignals for_the_thread;
  reader_ = std::thread([this, runs] {
    for (int64_t run = 0; run < runs.count; ++run) {
      for_each_piece({reinterpret_cast<Address>(runs.first + run * runs.stride), runs.bytes}, [&](Span piece) {
        if (!is_closed_.test()) read_pages({piece.first, 1});
      });
    }
    is_closed_.wait(false);
    unmap();
  });
}

void FileWindow::close() {
  is_closed_.test_and_set();
  is_closed_.notify_one();
}

FileWindow::~FileWindow() {
  close();
  reader_.joinable() ? reader_.join() : unmap();
}

/// In pieces, since no other thread of the process can map memory meanwhile.
void FileWindow::unmap() const {
  for_each_piece(mapping_, Mapping::release);
  ::munmap(reinterpret_cast<void*>(mapping_.first), mapping_.bytes);
}

}  // namespace symfuse::llama
