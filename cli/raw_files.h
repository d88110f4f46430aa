#pragma once

#include <filesystem>
#include <span>

#include "array.h"

namespace symfuse::cli {

/// An array in a file with no header: little-endian and row-major.
struct RawFile {
  std::filesystem::path path;
  DType type;
  Dims shape;

  bool exists() const;

  /// Throws `UsageError` unless the file is there and has the size that its shape implies.
  void check() const;

  Array read() const;
};

/// Creates the folder if need be, and checks that files can be made in it.
void prepare_output_folder(const std::filesystem::path& folder);

/// The file appears whole or not at all, even if this process is killed.
void write_whole(const std::filesystem::path& path, std::span<const std::byte> bytes);

}  // namespace symfuse::cli
