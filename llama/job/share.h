#pragma once

#include <map>
#include <string>
#include <vector>

#include "job/courier.h"
#include "job/orders.h"

namespace symfuse::llama {

/// fp32 [experts, outputs] for the gate, up and down, where they have one.
using Biases = std::array<ConstTensorView, 3>;

/// Tokens in fp32 with int32 ids, as `MoeLayer::forward` takes them.
struct Routed {
  TensorView out;
  ConstTensorView x;
  ConstTensorView ids;
  ConstTensorView weights;
};

/// One PE's slices of all weights, and how it carries out each order. All PEs run the same code. PE 0 adds the data,
/// and the workers leave those arguments out.
class Share {
 public:
  /// Collective. `world` has no deadline, since workers may wait for an order for any length of time.
  explicit Share(const Team& world);

  const Team& world() const { return world_; }
  bool spans_hosts() const { return spans_hosts_; }

  /// Collective. PE 0 sends `order`, and the others wait for it as long as that takes.
  void announce(Order& order) const;

  void obey(const Reserve& order) const;
  /// Each expert's rows follow each other.
  void obey(const Pack& order, const std::byte* rows = nullptr, int64_t expert_stride = 0);
  void obey(const Drop& order);
  std::vector<int64_t> obey(const Tally& order) const;
  void obey(const Multiply& order, std::span<const TensorView> outs = {}, const ConstTensorView& x = {});
  /// `out` has a row for each slot. `x` and `ids` are contiguous.
  void obey(const MultiplyRouted& order, const Routed& call = {});
  void obey(const Fuse& order, const Biases& biases = {});
  void obey(const Forward& order, const Routed& call = {});

 private:
  struct Stack {
    GroupedMatmul own;
    std::vector<RowRange> rows;  ///< By PE.
    std::string name;

    int64_t outputs() const { return rows.back().first + rows.back().count; }
  };

  struct Layer {
    MoeLayer moe;
    int64_t hidden_size;
  };

  bool leads() const { return world_.pe() == 0; }
  /// Runs a step of this PE's own. If it throws on any PE, this does on all.
  void together(std::string_view what, const std::function<void()>& step) const;
  /// This PE's `rows` of a stack that PE 0 has, as bytes [experts, rows, row_bytes]. A worker's lie in `storage`.
  ConstTensorView receive(std::span<const RowRange> rows, const Runs& first_rows,
                          std::vector<std::byte>& storage) const;
  /// Brings the workers' columns of `sorted_results_` to PE 0. This PE's rows are `width` apart.
  void collect_columns(const Stack& stack, int64_t rows, int64_t width);

  const Team world_;
  const std::optional<Team> leader_alone_;
  const Courier courier_;
  const bool spans_hosts_;
  const std::vector<int> sharing_memory_;  ///< The PEs that draw on the same free memory as this one.

  std::map<WeightId, Linear> dense_;
  std::map<WeightId, Stack> stacks_;
  std::map<WeightId, Layer> layers_;

  // Kept from call to call.
  std::vector<LinearOutput> outputs_;
  std::vector<float> x_;
  std::vector<std::int32_t> ids_;
  std::vector<float> sorted_rows_;
  std::vector<float> sorted_results_;
};

}  // namespace symfuse::llama
