#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "job/attachment.h"
#include "job/courier.h"
#include "job/file_window.h"
#include "job/orders.h"

namespace symfuse::llama {

/// fp32 [experts, outputs] for the gate, up and down, where they have one.
using Biases = std::array<ConstTensorView, 3>;

/// Runs a step of this PE's own. If it throws on any PE, this does on all.
void together(const Team& team, std::string_view what, const std::function<void()>& step);

/// One PE's part of all packed weights. Making them is collective. PE 0 adds the data, and the workers leave it out.
class Weights {
 public:
  /// Matrices of which each PE has some rows, or some whole ones.
  struct Stack {
    std::optional<GroupedMatmul> own;
    std::vector<RowRange> parts;  ///< By PE.
    int64_t outputs;
    bool has_whole_matrices;
    Placement placement;  ///< Of experts.
    std::string name;
  };

  explicit Weights(const Team& world);

  /// Whether this PE can reach the memory of `pe` directly.
  bool is_neighbour(int pe) const { return courier_.is_neighbour(pe); }

  /// The rows of each matrix follow each other.
  void pack(const Pack& order, const std::byte* rows, Attachment& attachment);
  void unpack(const Unpack& order, std::byte* rows);
  void fuse(const Fuse& order, const Biases& biases, Attachment& attachment);
  void drop(Id id);
  int64_t bytes() const;

  bool is_sliced(Id dense) const { return sliced_.contains(dense); }
  const Linear& dense(Id id) const { return dense_.at(id); }
  const Stack& stack(Id id) const { return stacks_.at(id); }
  MoeLayer& layer(Id id) { return layers_.at(id); }

 private:
  /// A stack that PE 0 has, and perhaps some workers too. The others have its sizes, and no address.
  struct Source {
    Runs first_rows;
    FileWindow* window = nullptr;  ///< If that is where this PE has it.
  };

  void pack_dense(const Pack& order, const Source& source);
  void pack_stack(const Pack& order, const Source& source);
  std::vector<RowRange> slices_of(int64_t outputs, const Placement& placement) const;
  /// This PE's `rows` of it, as bytes [matrices, rows, row_bytes]. If they must be sent, they lie in `storage`.
  ConstTensorView receive(std::span<const RowRange> rows, const Source& source, std::vector<std::byte>& storage) const;

  const Team world_;
  const Team alone_;
  const Courier courier_;
  std::unique_ptr<FileWindow> last_window_;  ///< It closes while the next tensor is packed.
  std::vector<std::byte> unpacked_;          ///< A worker's rows on their way to PE 0.
  std::map<Id, Linear> dense_;
  std::set<Id> sliced_;
  std::map<Id, Stack> stacks_;
  std::map<Id, MoeLayer> layers_;
};

}  // namespace symfuse::llama
