#include "backend/model_files.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include <fmt/core.h>

#include "job/file_window.h"
#include "job/mirrors.h"

namespace symfuse::llama {

/// Those that are read-only and shared, as llama.cpp's are.
std::vector<ModelFiles::MappedFile> ModelFiles::mapped_files() {
  std::vector<MappedFile> files;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.compare(line.find(' '), 5, " r--s") != 0) continue;
    std::istringstream fields(line);
    MappedFile& file = files.emplace_back();
    Address end = 0;
    char dash = 0;
    std::string unused;
    fields >> std::hex >> file.span.first >> dash >> end >> unused >> file.offset >> unused >> std::dec >> file.inode;
    std::getline(fields >> std::ws, file.path);
    file.span.bytes = static_cast<int64_t>(end - file.span.first);
  }
  return files;
}

Origin ModelFiles::find(const std::byte* data) {
  const std::lock_guard lock(mutex_);
  const auto address = reinterpret_cast<Address>(data);
  const auto is_still_there = [](const MappedFile& file) {
    std::error_code error;
    const std::string link = fmt::format("/proc/self/map_files/{:x}-{:x}", file.span.first, file.span.end());
    return std::filesystem::read_symlink(link, error) == file.path;
  };
  if (!last_ || !last_->span.contains(address) || !is_still_there(*last_)) {
    const std::vector<MappedFile> files = mapped_files();
    const auto found = std::ranges::find_if(files, [&](const MappedFile& each) { return each.span.contains(address); });
    if (found == files.end()) return {};
    last_ = *found;
  }
  const MappedFile& file = *last_;
  struct stat status {};
  if (::stat(file.path.c_str(), &status) != 0 || status.st_ino != file.inode) return {true, std::nullopt};
  const auto offset = file.offset + static_cast<int64_t>(address - file.span.first);
  return {true, InFile{file.path, {status.st_dev, status.st_ino, offset}}};
}

void ModelFiles::note_unread(Span mapping) {
  const std::lock_guard lock(mutex_);
  unread_.push_back(mapping);
}

/// llama.cpp may keep its mapping, whose pages would count against the process for as long as it lives. A shared
/// mapping can give them up without losing what is in them.
void ModelFiles::note_packed(Span tensor) {
  Mapping::release(tensor);
  const std::lock_guard lock(mutex_);
  packed_.push_back(tensor);
}

void ModelFiles::read_the_rest() {
  const std::lock_guard lock(mutex_);
  std::ranges::sort(packed_);
  for (const MappedFile& left : mapped_files()) {
    if (std::ranges::none_of(unread_, [&](Span mapping) { return mapping.contains(left.span.first); })) continue;
    Address next = left.span.first;
    const auto read_up_to = [&](Address end) {
      if (next < end) read_pages({next, static_cast<int64_t>(end - next)});
    };
    for (const Span tensor : packed_) {
      read_up_to(std::min(page_of(tensor.first), left.span.end()));
      next = std::max(next, tensor.end());
    }
    read_up_to(left.span.end());
  }
  unread_.clear();
  packed_.clear();
}

ModelFiles& model_files() {
  static auto* const only = new ModelFiles;  // ggml may use it while the process ends.
  return *only;
}

}  // namespace symfuse::llama
