#pragma once

#include <vector>

#include <symfuse/symfuse.h>

#include "support/values.h"

namespace symfuse::test {

/// Tokens and their routing.
struct Tokens {
  Values x;
  std::vector<std::int64_t> ids;
  Values weights;

  int64_t count() const { return x.size(0); }
  int64_t slots() const { return weights.size(1); }
  ConstTensorView id_view() const { return {ids.data(), {count(), slots()}}; }
  Tokens slice(int64_t first, int64_t count) const;
};

/// How a test spreads a batch over PEs.
struct Spread {
  std::vector<int64_t> tokens;  ///< For each PE.
  Placement placement{};
  InitOptions options{};
  int64_t capacity = 0;
};

/// A whole layer with random weights, and its plain definition. It has the narrow arithmetic, which GPUs have too.
struct Model {
  Model(const MoeConfig& config, bool int8, std::uint64_t seed = 1);

  /// Ids are uniform over the experts and -1.
  Tokens tokens(int64_t count, int64_t slots, std::uint64_t seed = 2) const;

  MoeLayer layer(const Team& team, const Placement& placement = {}) const;

  /// The library's output, from PEs that are threads.
  Values run(const Tokens& tokens, const Spread& spread) const;
  Values run(const Tokens& tokens) const { return run(tokens, {{tokens.count()}}); }

  /// The output by the definition, in fp64 where that leaves a choice.
  Values reference(const Tokens& tokens) const;

  MoeConfig config;
  Values gate_up;
  Values down;
  Values gate_up_scales;
  Values down_scales;
};

Values forward(MoeLayer& layer, const Tokens& tokens, const MoeOptions& options = {});

/// The L2 norm of the difference, relative to that of `want`.
double relative_error(const Values& got, const Values& want);

}  // namespace symfuse::test
