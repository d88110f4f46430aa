#pragma once

#include "backend/compiler.h"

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
  void run(const ggml_cgraph& graph);
  /// The scheduler holds one graph at a time, and has begun another.
  void forget_plans();

 private:
  struct Entry {
    Id id;
    CompiledGraph graph;
    bool is_installed = false;
  };

  void prepare_tensors(Leader& leader, const CompiledGraph& graph) const;
  void arrange_caches(Leader& leader, const CompiledGraph& graph);
  void replay(Leader& leader, Entry& entry);
  void say_what_is_slow(const CompiledGraph& graph);

  const Face face_;
  int threads_ = 0;
  std::map<std::uint64_t, Entry> plans_;  ///< By the id of the graph.
  std::vector<Id> forgotten_;             ///< The PEs drop them when they get the next.
  std::vector<CacheAccess> accesses_;
  std::vector<ggml_fp16_t> converted_mask_;
  bool has_spoken_ = false;
};

}  // namespace symfuse::llama
