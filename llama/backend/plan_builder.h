#pragma once

#include <unordered_map>
#include <unordered_set>

#include "backend/resident.h"
#include "backend/token_axes.h"

namespace symfuse::llama {

/// Appends the steps of a plan. It follows who holds each tensor, and adds the transfers that a step needs.
class PlanBuilder {
 public:
  /// A tensor that a step reads, or null, and its axis of tokens if the step can do with a share of that.
  struct Read {
    const ggml_tensor* tensor;
    int axis = kNoAxis;
  };

  /// `tokens` is 0 unless the PEs are to share the batch.
  PlanBuilder(int pes, int64_t tokens) : is_alone_(pes == 1) { plan_.tokens = tokens; }

  int64_t tokens() const { return plan_.tokens; }
  bool is_split(const ggml_tensor* tensor) const;

  /// Sees to it that `holder` has what the next step reads.
  void bring(Holder holder, std::span<const Read> reads);
  void bring(Holder holder, std::initializer_list<Read> reads) { bring(holder, {reads.begin(), reads.size()}); }

  void add(const Step& step) { plan_.steps.push_back(step); }
  /// After a step.
  void note_result(const ggml_tensor& tensor, Holder holder);

  /// A node for ggml's kernels. It has `axes` if it is split. `lone_source` is one that nothing else reads, or null.
  void add_node(const ggml_tensor& node, Holder holder, const TokenAxes* axes, const ggml_tensor* lone_source);

  struct Result {
    Plan plan;
    std::vector<Resident*> whole;     ///< It reads these, and not by heads.
    std::vector<Resident*> mirrored;  ///< The workers' copies of these must be current before a replay,
    std::vector<Resident*> outdated;  ///< and those of these are not after it.
  };
  Result finish();

 private:
  void bring_to_all(const ggml_tensor& base);
  void give_workers_memory(const ggml_tensor& base);
  Compute& compute_step(bool on_leader);

  const bool is_alone_;
  Plan plan_;
  /// Of the tensors that are no views. PE 0 holds any that is missing, as it was before the replay.
  std::unordered_map<const ggml_tensor*, Holder> holders_;
  std::unordered_set<Resident*> whole_;
  std::unordered_set<Resident*> mirrored_;
  const ggml_tensor* last_node_ = nullptr;
};

}  // namespace symfuse::llama
