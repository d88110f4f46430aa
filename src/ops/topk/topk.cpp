#include "symfuse/topk.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "base/tensors.h"
#include "kernels/cpu/topk/selector.h"
#include "ops/topk/check.h"
#include "ops/topk/executor.h"
#include "ops/topk/segments.h"
#include "runtime/gpu/devices.h"

namespace symfuse {
namespace detail {
namespace {

/// out[i] = in[columns[i] * stride], for elements of `kBytes`.
template <int64_t kBytes, class Column>
void take(std::byte* out, const void* in, int64_t stride, std::span<const Column> columns) {
  const auto* const bytes = static_cast<const std::byte*>(in);
  const int64_t count = std::ssize(columns);
  const auto take_all = [&](auto step) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * kBytes, bytes + columns[i] * step * kBytes, kBytes);
  };
  stride == 1 ? take_all(std::integral_constant<int64_t, 1>{}) : take_all(stride);
}

/// Above this `k`, a row's sort is long enough to hide cache misses.
constexpr int64_t kLongSort = 256;

/// Nothing, if there is no such row or it is not contiguous.
Selector::Bytes bytes_of(const ConstTensorView& matrix, int64_t row) {
  if (row >= matrix.size(0) || matrix.stride(1) != 1) return {};
  return {row_of(matrix, row), static_cast<std::size_t>(matrix.size(1) * size_of(matrix.dtype()))};
}

/// Enough to give each thread a segment, if the rows are that long.
int64_t wanted_segments(int64_t rows, int64_t cols, int threads) {
  return std::min(ceil_div(threads, rows), cols / Executor::kGrainElements);
}

/// One checked call that has something to write.
class Topk {
 public:
  Topk(const TensorView& values, const TensorView& indices, const ConstTensorView& scores, const TopkOptions& options,
       const Executor& executor)
      : values_(values),
        indices_(indices),
        scores_(scores),
        options_(options),
        executor_(executor),
        segments_(cols(), k(), wanted_segments(rows(), cols(), executor.threads())) {}

  void run() const {
    if (segments_.count() == 1) {
      run_short_rows();
    } else if (rows() >= executor_.threads()) {
      run_long_rows();
    } else {
      run_shared_rows();
    }
  }

 private:
  int64_t rows() const { return scores_.size(0); }
  int64_t cols() const { return scores_.size(1); }
  int64_t k() const { return values_.size(1); }
  int64_t selector_bytes() const { return Selector::scratch_bytes(segments_.longest()); }

  void run_short_rows() const {
    executor_.run(rows(), cols(), selector_bytes(), [&](Range some, std::byte* scratch) {
      Selector selector(executor_.kernels(), cols(), scratch);
      for (int64_t row = some.first; row < some.end(); ++row) {
        selector.load(row_of(scores_, row), scores_.dtype(), cols(), scores_.stride(1), options_.largest);
        if (k() > kLongSort) {
          selector.fetch_while_sorting(bytes_of(scores_, row + 1), bytes_of(values_, row), bytes_of(indices_, row));
        }
        write(row, selector.best(k()));
      }
    });
  }

  void run_long_rows() const {
    const int64_t bytes = segments_.lists_bytes() + std::max(selector_bytes(), segments_.merge_bytes());
    executor_.run(rows(), cols(), bytes, [&](Range some, std::byte* lists) {
      std::byte* const scratch = lists + segments_.lists_bytes();
      for (int64_t row = some.first; row < some.end(); ++row) {
        for (int64_t segment = 0; segment < segments_.count(); ++segment) fill_list(lists, row, segment, scratch);
        write(row, segments_.merge(lists, scratch));
      }
    });
  }

  void run_shared_rows() const {
    LocalBuffer lists(rows() * segments_.lists_bytes());
    const auto lists_of = [&](int64_t row) { return lists.data() + row * segments_.lists_bytes(); };
    const int64_t count = segments_.count();
    executor_.run(rows() * count, segments_.longest(), selector_bytes(), [&](Range some, std::byte* scratch) {
      for (int64_t i = some.first; i < some.end(); ++i) fill_list(lists_of(i / count), i / count, i % count, scratch);
    });
    executor_.run(rows(), k(), segments_.merge_bytes(), [&](Range some, std::byte* scratch) {
      for (int64_t row = some.first; row < some.end(); ++row) write(row, segments_.merge(lists_of(row), scratch));
    });
  }

  void fill_list(std::byte* lists, int64_t row, int64_t segment, std::byte* scratch) const {
    const Range columns = segments_.columns(segment);
    const int64_t stride = scores_.stride(1);
    const std::byte* const first = row_of(scores_, row) + columns.first * stride * size_of(scores_.dtype());
    Selector selector(executor_.kernels(), segments_.longest(), scratch);
    const std::span<const int32_t> keys =
        selector.load(first, scores_.dtype(), columns.count, stride, options_.largest);
    const std::span<Segments::Entry> list = segments_.list(lists, segment);
    std::ranges::transform(selector.best(std::ssize(list)), list.begin(), [&](int32_t position) {
      return Segments::Entry{keys[position], position};
    });
  }

  /// Values are copied from the row, since keys do not tell zeros or NaNs apart.
  template <class Column>
  void write(int64_t row, std::span<const Column> columns) const {
    const auto take_values = scores_.dtype() == DType::kFloat32 ? take<4, Column> : take<2, Column>;
    take_values(row_of(values_, row), row_of(scores_, row), scores_.stride(1), columns);
    std::byte* const out = row_of(indices_, row);
    const bool wide = indices_.dtype() == DType::kInt64;
    if (is_given(options_.labels)) {
      (wide ? take<8, Column> : take<4, Column>)(out, options_.labels.data(), options_.labels.stride(0), columns);
    } else if (wide) {
      widen(reinterpret_cast<int64_t*>(out), columns);
    } else {
      std::ranges::copy(columns, reinterpret_cast<std::uint32_t*>(out));
    }
  }

  static void widen(int64_t* out, std::span<const int64_t> columns) { std::ranges::copy(columns, out); }
  void widen(int64_t* out, std::span<const int32_t> columns) const {
    topk_kernels(executor_.kernels(), k()).widen(out, columns.data(), static_cast<int>(k()));
  }

  const TensorView& values_;
  const TensorView& indices_;
  const ConstTensorView& scores_;
  const TopkOptions& options_;
  const Executor& executor_;
  const Segments segments_;
};

void topk_on_gpu(const TensorView& values, const TensorView& indices, const ConstTensorView& scores,
                 const TopkOptions& options) {
  gpu_of(scores.device())
      .run(task::Topk{matrix_of(values), matrix_of(indices), matrix_of(scores), matrix_of(options.labels),
                      scores.size(0), scores.size(1), values.size(1), options.largest},
           options.stream);
}

}  // namespace
}  // namespace detail

void topk(const TensorView& values, const TensorView& indices, const ConstTensorView& scores, std::int64_t k,
          const TopkOptions& options) {
  detail::as_operator("topk", [&] {
    detail::check_topk(values, indices, scores, k, options);
    const detail::Executor executor(options.team);
    if (scores.size(0) == 0 || k == 0) return;
    if (!scores.device().is_cpu()) return detail::topk_on_gpu(values, indices, scores, options);
    detail::Topk(values, indices, scores, options, executor).run();
  });
}

}  // namespace symfuse
