// What topk.py loads through ctypes: symfuse::topk, and the same job done with Highway's VQSort.

#include <bit>
#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include <hwy/contrib/sort/vqsort.h>
#include <hwy/targets.h>

#include <symfuse/symfuse.h>

#define EXPORTED extern "C" [[gnu::visibility("default")]]

namespace {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

/// Mirrored in topk.py.
struct Problem {
  const float* scores;
  float* values;
  int64_t* indices;
  int64_t rows;
  int64_t cols;
  int64_t stride;
  int64_t k;
};

struct Job {
  // Binding would confine the peers' threads too, which start from this one.
  symfuse::Team team = symfuse::init({.pes = 1, .bind = false});
  std::string isa{team.isa()};
};

/// Rises as the value falls, and then with the column.
inline uint64_t key_of(float value, uint32_t column) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t rank = magnitude > 0x7f800000 ? 0
                        : bits == magnitude    ? 0x80000000 - magnitude
                                               : 0x80000000 + magnitude;
  return uint64_t{rank} << 32 | column;
}

void sort_keys(std::vector<uint64_t>& keys) {
#if defined(HWY_MAJOR) && (HWY_MAJOR > 1 || HWY_MINOR > 0)
  hwy::VQSort(keys.data(), keys.size(), hwy::SortAscending());
#else
  thread_local const hwy::Sorter sorter;
  sorter(keys.data(), keys.size(), hwy::SortAscending());
#endif
}

void vqsort_row(const Problem& problem, int64_t row, std::vector<uint64_t>& keys) {
  const auto [scores, values, indices, rows, cols, stride, k] = problem;
  const float* const in = scores + row * stride;
  for (int64_t col = 0; col < cols; ++col) keys[col] = key_of(in[col], static_cast<uint32_t>(col));
  sort_keys(keys);
  for (int64_t i = 0; i < k; ++i) indices[row * k + i] = static_cast<uint32_t>(keys[i]);
  for (int64_t i = 0; i < k; ++i) values[row * k + i] = in[static_cast<uint32_t>(keys[i])];
}

}  // namespace

/// Null, after a message, if the job cannot start.
EXPORTED Job* open_job() {
  try {
    Job* const job = new Job;
    if (job->isa == "avx2" || job->isa == "avxvnni")
      hwy::DisableTargets(HWY_AVX2 - 1);  // The same cap. Better targets have lower bits.
    return job;
  } catch (const symfuse::Error& error) {
    std::cerr << error.what() << '\n';
    return nullptr;
  }
}

EXPORTED void close_job(Job* job) { delete job; }
EXPORTED int job_threads(const Job* job) { return job->team.threads(); }
EXPORTED const char* job_isa(const Job* job) { return job->isa.c_str(); }

EXPORTED const char* highway_version() { return HIGHWAY_VERSION; }

EXPORTED void symfuse_topk(const Job* job, const Problem* problem) {
  const auto [scores, values, indices, rows, cols, stride, k] = *problem;
  symfuse::topk({values, {rows, k}}, {indices, {rows, k}}, {scores, {rows, cols}, {stride, 1}}, k, {.team = job->team});
}

EXPORTED void symfuse_route(const Job* job, const Problem* problem) {
  const auto [logits, weights, ids, tokens, experts, stride, k] = *problem;
  symfuse::route({ids, {tokens, k}}, {weights, {tokens, k}}, {logits, {tokens, experts}, {stride, 1}}, k,
                 {.renormalize = true, .team = job->team});
}

EXPORTED void vqsort_topk(const Job* job, const Problem* problem) {
#pragma omp parallel num_threads(job->team.threads())
  {
    std::vector<uint64_t> keys(problem->cols);
#pragma omp for schedule(dynamic, 16)
    for (int64_t row = 0; row < problem->rows; ++row) vqsort_row(*problem, row, keys);
  }
}
