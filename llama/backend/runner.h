#pragma once

#include "backend/compiler.h"
#include "backend/gpu/sharer.h"

namespace symfuse::llama {

/// Computes the parts of a graph that the scheduler hands over, for one of llama.cpp's contexts. It compiles each once,
/// and then has the PEs replay it.
class Runner {
 public:
  explicit Runner(Face face) : face_(face) {}
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  void set_threads(int threads) { threads_ = threads; }
  void share_with(ggml_backend_dev_t gpu);
  const Sharer* sharer() const { return sharer_ ? &*sharer_ : nullptr; }
  Arrivals& arrivals() { return arrivals_; }

  void run(const ggml_cgraph& graph);
  /// The scheduler holds one graph at a time, and has begun another.
  void forget_plans();

 private:
  /// A plan for some of a graph's nodes. That is all of them, unless it has blocks that the GPU may share.
  struct Part {
    Id id;
    CompiledGraph graph;
    std::optional<MoeBlock> shared;
    bool is_installed = false;
  };

  std::vector<Part> compile_parts(Leader& leader, const ggml_cgraph& graph);
  void run_on_pes(Leader& leader, Part& part);
  void prepare_tensors(Leader& leader, const CompiledGraph& graph) const;
  void arrange_caches(Leader& leader, const CompiledGraph& graph);
  void replay(Leader& leader, Part& part);
  void say_what_is_slow(const CompiledGraph& graph);

  const Face face_;
  int threads_ = 0;
  std::optional<Sharer> sharer_;
  Arrivals arrivals_;
  std::map<std::uint64_t, std::vector<Part>> plans_;  ///< By the id of the graph.
  std::vector<Id> forgotten_;                         ///< The PEs drop them when they get the next.
  std::vector<CacheAccess> accesses_;
  std::vector<ggml_fp16_t> converted_mask_;
  bool has_spoken_ = false;
};

}  // namespace symfuse::llama
