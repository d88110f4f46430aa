#include "backend/gpu/rounds.h"

#include <algorithm>
#include <utility>

#include "job/arrays.h"

namespace symfuse::llama {
namespace {

template <class Step>
void for_each_row(const Leader& leader, int64_t rows, Step step) {
#pragma omp parallel for num_threads(leader.threads())
  for (int64_t row = 0; row < rows; ++row) step(row);
}

void add(float* sum, const float* terms, int64_t count) { std::transform(sum, sum + count, terms, sum, std::plus()); }

}  // namespace

void Rounds::begin(const MoeBlock& block) {
  block_ = &block;
  hidden_ = block.out->ne[0];
  tokens_.clear();
  has_sum_.assign(block.out->ne[1], 0);
}

int64_t Rounds::gather(const Leader& leader, Experts experts) {
  keep_results(leader);
  constexpr int64_t kUnused = -1;
  std::vector<int64_t> next_slot(has_sum_.size(), kUnused);
  for (const Expert& expert : experts) {
    for (const Expert::Slot& slot : expert.slots) next_slot[slot.token] = 0;
  }
  tokens_.clear();
  for (int64_t token = 0; token < std::ssize(next_slot); ++token) {
    if (next_slot[token] == kUnused) continue;
    next_slot[token] = std::ssize(tokens_) * block_->slots;
    tokens_.push_back(token);
  }
  ids_.assign(tokens_.size() * block_->slots, -1);
  weights_.assign(ids_.size(), 0);
  for (const Expert& expert : experts) {
    for (const auto [token, weight] : expert.slots) {
      ids_[next_slot[token]] = expert.id;
      weights_[next_slot[token]++] = weight;
    }
  }

  const int64_t count = std::ssize(tokens_);
  const auto* const x = static_cast<const float*>(block_->x->data);
  float* const rows = make_room(rows_, count * hidden_);
  for_each_row(leader, count, [&](int64_t i) { std::copy_n(x + tokens_[i] * hidden_, hidden_, rows + i * hidden_); });
  return count;
}

void Rounds::multiply(Leader& leader) {
  leader.give(RunLayer{block_->layer.down.id, hidden_, block_->slots},
              RunLayer::Tokens{rows_.data(), ids_.data(), weights_.data(), std::ssize(tokens_)});
}

void Rounds::keep_results(const Leader& leader) {
  if (tokens_.empty()) return;
  float* const sums = make_room(sums_, std::ssize(has_sum_) * hidden_);
  for_each_row(leader, std::ssize(tokens_), [&](int64_t i) {
    float* const sum = sums + tokens_[i] * hidden_;
    if (std::exchange(has_sum_[tokens_[i]], 1) != 0) return add(sum, &rows_[i * hidden_], hidden_);
    std::copy_n(&rows_[i * hidden_], hidden_, sum);
  });
}

void Rounds::add_to_output(const Leader& leader) {
  auto* const out = static_cast<float*>(block_->out->data);
  for_each_row(leader, std::ssize(has_sum_), [&](int64_t token) {
    if (has_sum_[token] != 0) add(out + token * hidden_, &sums_[token * hidden_], hidden_);
    if (const auto row = std::ranges::lower_bound(tokens_, token); row != tokens_.end() && *row == token)
      add(out + token * hidden_, &rows_[(row - tokens_.begin()) * hidden_], hidden_);
  });
}

}  // namespace symfuse::llama
