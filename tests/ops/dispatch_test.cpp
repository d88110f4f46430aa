#include <algorithm>

#include "ops/moe_model.h"
#include "support/jobs.h"
#include "support/properties.h"

namespace symfuse::test {
namespace {

SYMFUSE_ON_EACH_TRANSPORT(Dispatch);

/// The rows that `expert` should get: by source PE, then by token.
std::vector<std::byte> rows_for(int64_t expert, const std::vector<Tokens>& batches) {
  std::vector<std::byte> rows;
  for (const Tokens& batch : batches) {
    for (int64_t token = 0; token < batch.count(); ++token) {
      const auto slots = std::span(batch.ids).subspan(token * batch.slots(), batch.slots());
      if (std::count(slots.begin(), slots.end(), expert) == 0) continue;
      const Values row = batch.x.take({token});
      rows.insert(rows.end(), row.bytes().begin(), row.bytes().end());
    }
  }
  return rows;
}

TEST_P(Dispatch, WithTheLayersExpertsBetweenItGivesTheLayersBits) {
  check_property(60, [] {
    const int pes = draw_from<int>({1, 2, 3, 8});
    const Model model(
        {draw(1, 9), draw(1, 60), 5, draw_from<DType>({DType::kFloat32, DType::kFloat16, DType::kBFloat16})}, false);
    const MoeConfig& config = model.config;
    std::vector<int> owners(config.num_experts);
    for (int& owner : owners) owner = draw<int>(0, pes - 1);
    const Placement placement = Placement::from_owners(owners);
    const MoeOptions options{draw_from<int64_t>({0, 0, 11})};
    std::vector<Tokens> batches(pes);
    for (int pe = 0; pe < pes; ++pe) batches[pe] = model.tokens(draw(0, draw_from<int>({0, 3, 60})), draw(0, 4), pe);

    std::atomic<int> wrong = 0;
    const auto body = [&](Team& world) {
      const Tokens& mine = batches[world.pe()];
      MoeLayer whole = model.layer(*world.split(world.pe()));
      MoeLayer layer = model.layer(world, placement);
      Dispatcher dispatcher(world, {config.num_experts, config.hidden_size, config.dtype, placement});
      const Dispatched rows = dispatcher.dispatch(mine.x.view(), mine.id_view(), options);
      const Values want = forward(layer, mine, options);  // It uses the workspace in between.

      const std::vector<int64_t> experts = local_experts(world, config.num_experts, placement);
      const int64_t row_bytes = config.hidden_size * size_of(config.dtype);
      for (std::size_t i = 0; i < experts.size(); ++i) {
        const int64_t count = rows.expert_offsets[i + 1] - rows.expert_offsets[i];
        std::byte* const first = static_cast<std::byte*>(rows.tokens.data()) + rows.expert_offsets[i] * row_bytes;
        if (options.capacity == 0 && std::vector(first, first + count * row_bytes) != rows_for(experts[i], batches))
          ++wrong;
        const TensorView view(first, config.dtype, {count, config.hidden_size});
        const float one = 1;
        whole.forward(view, view, {&experts[i], {count, 1}, {0, 0}}, {&one, {count, 1}, {0, 0}});
      }
      Values out = mine.x;
      dispatcher.combine(out.view(), rows.tokens, mine.weights.view());
      if (relative_error(out, want) != 0) ++wrong;
    };
    run(pes, body, {.threads = draw<int>(1, 2), .workspace_bytes = draw_from<int64_t>({8000, 1 << 26})});
    RC_ASSERT(wrong.load() == 0);
  });
}

TEST_P(Dispatch, MisuseIsAnErrorOnAllAndKeepsTheBatch) {
  const Model model({2, 8, 4, DType::kFloat32}, false);
  run(2, [&](Team& world) {
    Dispatcher dispatcher(world, {2, 8, DType::kFloat32});
    Tokens tokens = model.tokens(3, 1);
    tokens.ids = {0, 1, 1};
    tokens.weights.fill(1);
    Values out(DType::kFloat32, {3, 8});
    const auto refused = [](const std::function<void()>& call, int pe, const std::string& phrase) {
      expect_error(call, ErrorCode::kInvalidArgument, pe, {phrase});
    };
    refused([&] { dispatcher.combine(out.view(), out.view(), tokens.weights.view()); }, 0,
            "nothing has been dispatched");
    const Dispatched rows = dispatcher.dispatch(tokens.x.view(), tokens.id_view());
    EXPECT_THAT(std::vector(rows.expert_offsets.begin(), rows.expert_offsets.end()),
                testing::ElementsAre(0, 2 + 2 * world.pe()));
    refused([&] { dispatcher.combine(out.view(), out.view(), tokens.weights.view()); }, 0,
            "results has shape [3, 8], expected [2, 8]");
    tokens.ids[2] = 1 + world.pe();
    refused([&] { dispatcher.dispatch(tokens.x.view(), tokens.id_view()); }, 1, "token 2: expert id 2");
    dispatcher.combine(out.view(), rows.tokens, tokens.weights.view());
    EXPECT_EQ(out.bytes(), tokens.x.bytes());
  });
}

}  // namespace
}  // namespace symfuse::test
