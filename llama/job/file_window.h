#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "job/courier.h"
#include "job/orders.h"

namespace symfuse::llama {

/// This PE's own mapping of one tensor in a model's file. A thread reads ahead of those that pack the tensor, and gives
/// the pages up afterwards, so neither holds the others up.
class FileWindow {
 public:
  /// Null if `path` does not lead this process to that very file.
  static std::unique_ptr<FileWindow> open(const std::string& path, const FilePlace& place, int64_t bytes);

  FileWindow(const FileWindow&) = delete;
  FileWindow& operator=(const FileWindow&) = delete;
  ~FileWindow();

  const std::byte* data() const { return data_; }

  /// Starts to read `runs`, which lie in the window. It is called once at most.
  void read_ahead(Runs runs);
  /// Ends its use, and does not wait.
  void close();

 private:
  FileWindow(Span mapping, const std::byte* data) : mapping_(mapping), data_(data) {}

  void unmap() const;

  const Span mapping_;
  const std::byte* const data_;
  std::atomic_flag is_closed_;
  std::thread reader_;
};

/// Reads the pages of a mapped file that hold `part`, as far as the system lets it.
void read_pages(Span part);

}  // namespace symfuse::llama
