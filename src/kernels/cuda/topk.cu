// Top-k. A block sorts a tile of a row with CUB's radix sort, which is stable, so equal values keep their order. If the
// row is one tile, its best are written at once. Otherwise each tile leaves a list of its best, and pairs of lists are
// merged, and cut to k, until one is left.

#include <utility>

#include <cub/block/block_radix_sort.cuh>

#include "kernels/cuda/device.cuh"

namespace symfuse::detail::cuda {
namespace {

constexpr int kKeysPerThread = 8;
constexpr int64_t kLongestTile = 512 * kKeysPerThread;

/// Rows take turns if their lists would need more than this.
constexpr int64_t kScratchBytes = 256 * kMiB;

/// An entry is a key above a column, so entries differ and rise in the order of the result. This one pads lists.
constexpr uint64_t kNoEntry = UINT64_MAX;

/// Sorted lists of one length, [row][list][entry].
struct Lists {
  uint64_t* entries;
  int64_t first_row;
  int64_t rows;
  int64_t count;
  int64_t length;
};

__device__ int key_bits(const task::Topk& task) { return task.scores.type == DType::kFloat32 ? 32 : 16; }

__device__ uint32_t key_at(const task::Topk& task, int64_t row, int64_t column) {
  const int64_t index = index_of(task.scores, row, column);
  const uint32_t key = task.scores.type == DType::kFloat32
                           ? rising_key(at<float>(task.scores.data, index))
                           : rising_key(at<std::uint16_t>(task.scores.data, index), 16,
                                        task.scores.type == DType::kFloat16 ? 0x7c00 : 0x7f80);
  return task.largest ? ~key : key;
}

/// Values are copied from the row, since keys do not tell zeros or NaNs apart.
__device__ void write_result(const task::Topk& task, int64_t row, int64_t rank, int64_t column) {
  const int64_t from = index_of(task.scores, row, column);
  const int64_t to = index_of(task.values, row, rank);
  if (task.scores.type == DType::kFloat32) {
    at<uint32_t>(task.values.data, to) = at<uint32_t>(task.scores.data, from);
  } else {
    at<std::uint16_t>(task.values.data, to) = at<std::uint16_t>(task.scores.data, from);
  }
  int64_t label = column;
  if (task.labels.data != nullptr) {
    const int64_t index = index_of(task.labels, 0, column);
    label = task.labels.type == DType::kInt64 ? at<int64_t>(task.labels.data, index)
                                              : at<uint32_t>(task.labels.data, index);
  }
  store_index(task.indices, row, rank, label);
}

/// Without `lists.entries`, a row is one tile.
template <int kBlockThreads>
__global__ void __launch_bounds__(kBlockThreads) sort_tiles(task::Topk task, Lists lists) {
  using Sort = cub::BlockRadixSort<uint32_t, kBlockThreads, kKeysPerThread, uint32_t>;
  __shared__ typename Sort::TempStorage storage;
  for (int64_t tile = blockIdx.x; tile < lists.rows * lists.count; tile += gridDim.x) {
    const int64_t row = lists.first_row + tile / lists.count;
    constexpr int64_t kTile = int64_t{kBlockThreads} * kKeysPerThread;
    const Range columns = Range{0, task.columns}.part(tile % lists.count * kTile, kTile);
    uint32_t keys[kKeysPerThread];
    uint32_t places[kKeysPerThread];
    for (int i = 0; i < kKeysPerThread; ++i) {
      places[i] = threadIdx.x * kKeysPerThread + i;
      keys[i] = int64_t{places[i]} < columns.count ? key_at(task, row, columns.first + places[i]) : UINT32_MAX;
    }
    Sort(storage).SortBlockedToStriped(keys, places, 0, key_bits(task));
    for (int i = 0; i < kKeysPerThread; ++i) {
      const int64_t rank = i * kBlockThreads + threadIdx.x;
      if (rank >= lists.length) continue;
      const int64_t column = columns.first + places[i];
      if (lists.entries == nullptr) {
        write_result(task, row, rank, column);
      } else {
        lists.entries[tile * lists.length + rank] = rank < columns.count ? uint64_t{keys[i]} << 32 | column : kNoEntry;
      }
    }
    __syncthreads();  // The sort's storage is free again.
  }
}

/// A thread for each entry of `to`, which finds by bisection how many of those before it come from the first list.
__global__ void merge_lists(Lists from, Lists to) {
  for (int64_t index = first_element(); index < to.rows * to.count * to.length; index += element_step()) {
    const int64_t rank = index % to.length;
    const int64_t list = index / to.length % to.count;
    const uint64_t* const first = from.entries + (index / to.length / to.count * from.count + 2 * list) * from.length;
    const auto left = [&](int64_t i) { return i < from.length ? first[i] : kNoEntry; };
    const auto right = [&](int64_t i) {
      return i < from.length && 2 * list + 1 < from.count ? first[from.length + i] : kNoEntry;
    };
    int64_t low = 0;
    for (int64_t high = rank; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (left(middle) < right(rank - 1 - middle)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    const uint64_t a = left(low);
    const uint64_t b = right(rank - low);
    to.entries[index] = a < b ? a : b;
  }
}

__global__ void write_results(task::Topk task, Lists best) {
  for (int64_t index = first_element(); index < best.rows * task.k; index += element_step())
    write_result(task, best.first_row + index / task.k, index % task.k, static_cast<uint32_t>(best.entries[index]));
}

Lists first_lists(const task::Topk& task) {
  return {nullptr, 0, task.rows, ceil_div(task.columns, kLongestTile), std::min(task.k, kLongestTile)};
}

Lists merged(Lists lists, int64_t k) {
  lists.count = ceil_div(lists.count, 2);
  lists.length = std::min(k, 2 * lists.length);
  return lists;
}

/// The most entries that a row has at any step.
int64_t row_entries(const task::Topk& task) {
  Lists lists = first_lists(task);
  int64_t most = lists.count * lists.length;
  while (lists.count > 1) {
    lists = merged(lists, task.k);
    most = std::max(most, lists.count * lists.length);
  }
  return most;
}

int64_t rows_at_once(const task::Topk& task) {
  return std::clamp<int64_t>(kScratchBytes / (2 * row_entries(task) * int64_t{sizeof(uint64_t)}), 1, task.rows);
}

}  // namespace

int64_t scratch_bytes(const task::Topk& task) {
  return task.columns <= kLongestTile ? 0 : 2 * rows_at_once(task) * row_entries(task) * int64_t{sizeof(uint64_t)};
}

void queue(const task::Topk& task, std::byte* scratch, cudaStream_t stream) {
  Lists lists = first_lists(task);
  if (task.columns <= 32 * kKeysPerThread) return launch(sort_tiles<32>, task.rows, 32, stream, task, lists);
  if (task.columns <= 128 * kKeysPerThread) return launch(sort_tiles<128>, task.rows, 128, stream, task, lists);
  if (task.columns <= kLongestTile) return launch(sort_tiles<512>, task.rows, 512, stream, task, lists);

  const int64_t step = rows_at_once(task);
  for (int64_t first_row = 0; first_row < task.rows; first_row += step) {
    lists = first_lists(task);
    lists.entries = reinterpret_cast<uint64_t*>(scratch);
    lists.first_row = first_row;
    lists.rows = std::min(step, task.rows - first_row);
    uint64_t* spare = lists.entries + step * row_entries(task);
    launch(sort_tiles<512>, lists.rows * lists.count, 512, stream, task, lists);
    while (lists.count > 1) {
      Lists next = merged(lists, task.k);
      next.entries = std::exchange(spare, lists.entries);
      launch(merge_lists, ceil_div(next.rows * next.count * next.length, kThreads), kThreads, stream, lists, next);
      lists = next;
    }
    launch(write_results, ceil_div(lists.rows * task.k, kThreads), kThreads, stream, task, lists);
  }
}

}  // namespace symfuse::detail::cuda
