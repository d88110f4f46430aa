#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include <symfuse/tensor.h>

namespace symfuse::test {

using std::int64_t;

/// A row-major array of fp32, fp16, bf16 or int8 that reads and writes floats.
class Values {
 public:
  Values() = default;
  Values(DType type, const Dims& shape) : type_(type), shape_(shape), count_(1) {
    for (const int64_t size : shape) count_ *= size;
    bytes_.resize(count_ * size_of(type));
  }

  /// Normal floats, or int8 over its whole range.
  static Values random(DType type, const Dims& shape, std::mt19937_64& random, float deviation = 1) {
    Values values(type, shape);
    std::normal_distribution<float> normal(0, deviation);
    for (int64_t i = 0; i < values.count(); ++i) {
      values.set(i, type == DType::kInt8 ? static_cast<float>(random() % 256) - 128 : normal(random));
    }
    return values;
  }

  static float round_to(DType type, float value) {
    if (type == DType::kFloat16) return static_cast<float>(Float16(value));
    return type == DType::kBFloat16 ? static_cast<float>(BFloat16(value)) : value;
  }

  float operator[](int64_t i) const {
    if (type_ == DType::kFloat16) return static_cast<float>(read<Float16>(i));
    if (type_ == DType::kBFloat16) return static_cast<float>(read<BFloat16>(i));
    return type_ == DType::kInt8 ? static_cast<float>(read<std::int8_t>(i)) : read<float>(i);
  }

  void set(int64_t i, float value) {
    if (type_ == DType::kFloat16) return write(i, Float16(value));
    if (type_ == DType::kBFloat16) return write(i, BFloat16(value));
    type_ == DType::kInt8 ? write(i, static_cast<std::int8_t>(value)) : write(i, value);
  }

  void fill(float value) {
    for (int64_t i = 0; i < count_; ++i) set(i, value);
  }

  DType type() const { return type_; }
  int64_t count() const { return count_; }
  int64_t size(int axis) const { return shape_[axis]; }
  const std::vector<std::byte>& bytes() const { return bytes_; }
  std::byte* at(int64_t i) { return bytes_.data() + i * size_of(type_); }
  const std::byte* at(int64_t i) const { return bytes_.data() + i * size_of(type_); }
  TensorView view() { return {bytes_.data(), type_, shape_}; }
  ConstTensorView view() const { return {bytes_.data(), type_, shape_}; }

  /// A copy of these entries of the first axis.
  Values take(const std::vector<int64_t>& entries) const {
    Dims shape = shape_;
    shape[0] = std::ssize(entries);
    Values part(type_, shape);
    const int64_t stride = view().stride(0);
    for (int64_t i = 0; i < shape[0]; ++i)
      std::copy(at(entries[i] * stride), at((entries[i] + 1) * stride), part.at(i * stride));
    return part;
  }

  /// A copy with the last two axes swapped.
  Values transposed() const {
    Values result(type_, view().transposed().shape());
    const int64_t rows = shape_[shape_.rank() - 2];
    const int64_t columns = shape_[shape_.rank() - 1];
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t inside = i % (rows * columns);
      std::copy(at(i), at(i + 1), result.at(i - inside + inside % columns * rows + inside / columns));
    }
    return result;
  }

 private:
  template <class T>
  T read(int64_t i) const {
    T value;
    std::memcpy(static_cast<void*>(&value), &bytes_[i * sizeof(T)], sizeof(T));
    return value;
  }

  template <class T>
  void write(int64_t i, T value) {
    std::memcpy(&bytes_[i * sizeof(T)], &value, sizeof(T));
  }

  DType type_ = DType::kFloat32;
  Dims shape_;
  int64_t count_ = 0;
  std::vector<std::byte> bytes_;
};

}  // namespace symfuse::test
