#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <symfuse/gpu.h>
#include <symfuse/tensor.h>

namespace symfuse::cli {

using std::int64_t;

/// The bytes of an array of this shape. Throws `UsageError` if they overflow.
int64_t bytes_of(DType type, const Dims& shape);

/// Throws kOutOfMemory unless the machine has this much left. Linux would grant it, and then kill the process.
void check_memory(double bytes);

/// A row-major array that owns its memory, which starts out zero.
class Array {
 public:
  Array() = default;
  Array(DType type, const Dims& shape);
  /// Over memory that exists already, and stays as it is.
  Array(DType type, const Dims& shape, std::shared_ptr<void> memory);

  const TensorView& view() const { return view_; }
  DType dtype() const { return view_.dtype(); }
  int64_t count() const { return std::ssize(bytes_) / size_of(dtype()); }
  std::span<std::byte> bytes() const { return bytes_; }

  template <class T>
  T* data() const {
    return static_cast<T*>(view_.data());
  }

  /// Fills a float array with normal values, and one of bytes with uniform ones. Each (seed, stream) differs.
  void randomize(std::uint64_t seed, std::uint64_t stream, float deviation = 1) const;

 private:
  std::shared_ptr<void> memory_;
  std::span<std::byte> bytes_;
  TensorView view_;
};

/// An array where an operator is to find it: on the CPU the array itself, and on a GPU a copy.
class Resident {
 public:
  Resident(Array array, Device device);

  const TensorView& view() const { return view_; }

  /// Brings what the operator wrote into the array.
  void fetch() const;

 private:
  Array array_;
  GpuMemory memory_;
  TensorView view_;
};

/// `out[i] = data[first + i * stride]`, for fp32, fp16, bf16 or int8 data.
void read_values(std::span<double> out, const void* data, DType type, int64_t first, int64_t stride = 1);

/// `value` rounded to fp32 and then to `type`.
float round_to(DType type, double value);

/// Which of `count` rows to check if there is time for `affordable`: evenly spaced, the first and the last among them.
std::vector<int64_t> evenly_spaced(int64_t count, double affordable);

/// A small, fast generator (SplitMix64).
class Random {
 public:
  Random(std::uint64_t seed, std::uint64_t stream) : state_(seed) { state_ = next() + stream * 0xd1342543de82ef95; }

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  /// Mean 0 and deviation 1: the sum of eight random bytes, which is close to normal and quick enough for weights.
  float normal() {
    const std::uint64_t bits = next();
    constexpr std::uint64_t kEven = 0x00ff00ff00ff00ff;
    const std::uint64_t sum = ((bits & kEven) + (bits >> 8 & kEven)) * 0x0001000100010001 >> 48;
    const auto fraction = static_cast<float>(bits * 0x2545f4914f6cdd1d >> 48) * 0x1p-16F;
    return (static_cast<float>(sum) + fraction - 1020.5F) * (1 / 209.02F);
  }

 private:
  std::uint64_t state_;
};

}  // namespace symfuse::cli
