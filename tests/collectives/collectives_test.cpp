#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <thread>

#include "support/jobs.h"
#include "support/properties.h"
#include "support/values.h"

namespace symfuse::test {
namespace {

using testing::ElementsAre;
using Ints = std::vector<int>;
using Counts = std::vector<int64_t>;

SYMFUSE_ON_EACH_TRANSPORT(Collectives);

enum class Kind { kAllGather, kAllToAll, kBroadcast, kReduceScatter, kAllReduce, kReduce };

int64_t sum_of(const Counts& counts, std::size_t first_n) {
  return std::accumulate(counts.begin(), counts.begin() + first_n, int64_t{0});
}

/// A random call of any collective, and its result by the definition.
struct Call {
  explicit Call(int pes)
      : pes(pes), kind(static_cast<Kind>(draw(0, 5))), root(draw<int>(0, pes - 1)), uneven(draw(0, 1) == 1) {
    const int64_t scale = draw_from<int64_t>({0, 3, 120, 3000, 70000});
    const int64_t even = draw(0, scale);
    sent.assign(pes, Counts(pes, even));
    for (Counts& row : sent) {
      for (int64_t& count : row) count = uneven ? draw(0, 1) * draw(0, scale) : even;
    }
    for (int pe = 0; pe < pes; ++pe) {
      const int64_t size = kind == Kind::kAllGather ? sent[0][pe] : sum_of(sent[kind == Kind::kAllToAll ? pe : 0], pes);
      Ints& input = inputs.emplace_back(size);
      for (int64_t i = 0; i < size; ++i) input[i] = static_cast<int>((i * 7919 + int64_t{pe} * 104729) % 1000003);
    }
  }

  Ints expected(int pe) const {
    Ints all;
    if (kind == Kind::kBroadcast) return inputs[root];
    if (kind == Kind::kAllGather || kind == Kind::kAllToAll) {
      for (int source = 0; source < pes; ++source) {
        const auto first = inputs[source].begin() + (kind == Kind::kAllToAll ? sum_of(sent[source], pe) : 0);
        all.insert(all.end(), first, kind == Kind::kAllToAll ? first + sent[source][pe] : inputs[source].end());
      }
      return all;
    }
    all.resize(inputs[0].size());
    for (const Ints& input : inputs) std::transform(all.begin(), all.end(), input.begin(), all.begin(), std::plus());
    if (kind == Kind::kReduceScatter) return {all.begin() + sum_of(sent[0], pe), all.begin() + sum_of(sent[0], pe + 1)};
    return kind == Kind::kReduce && pe != root ? Ints() : all;
  }

  void run(const Team& world, std::span<int> out, std::span<int> in) const {
    Counts received;
    for (const Counts& row : sent) received.push_back(row[world.pe()]);
    const auto counts = [&](const Counts& list) { return uneven ? std::span(list) : std::span<const int64_t>(); };
    if (kind == Kind::kAllGather) world.all_gather(out, in, {counts(sent[0])});
    if (kind == Kind::kAllToAll) world.all_to_all(out, in, {counts(sent[world.pe()]), counts(received)});
    if (kind == Kind::kBroadcast) std::memmove(out.data(), in.data(), in.size_bytes()), world.broadcast(out, root);
    if (kind == Kind::kReduceScatter) world.reduce_scatter(out, in, {.counts = counts(sent[0])});
    if (kind == Kind::kAllReduce) world.all_reduce(out, in);
    if (kind == Kind::kReduce) world.reduce(out, in, root);
  }

  int pes;
  Kind kind;
  int root;
  bool uneven;
  std::vector<Counts> sent;
  std::vector<Ints> inputs;
};

TEST_P(Collectives, AnySizeMemoryAndOverlapGivesTheDefinition) {
  check_property(300, [] {
    const Call call(draw_from<int>({1, 2, 3, 8}));
    const int64_t symmetric_pes = draw_from<int64_t>({0, 1, 8, 8});
    const int64_t overlap = draw(0, 3);  // Apart, in place, at one start, or shifted by one.
    const int64_t room =
        2 + sum_of(call.sent[0], call.pes) + call.pes * *std::max_element(call.sent[0].begin(), call.sent[0].end());
    std::vector<Ints> wanted;
    int64_t size = room;
    for (int pe = 0; pe < call.pes; ++pe) {
      size = std::max(size, 2 + std::ssize(wanted.emplace_back(call.expected(pe))) + std::ssize(call.inputs[pe]));
    }
    std::vector<Ints> results(call.pes);
    std::vector<Ints> repeated(call.pes);
    const auto body = [&](Team& world) {
      const int pe = world.pe();
      const auto symmetric = world.alloc<int>(size);
      Ints ordinary(size);
      int* const memory = pe < symmetric_pes ? symmetric.data() : ordinary.data();
      const int64_t own_part = overlap == 1 ? sum_of(call.sent[0], pe) : 0;
      const std::span in(memory + (call.kind == Kind::kAllGather ? own_part : 0), call.inputs[pe].size());
      const int64_t shift = overlap == 0                        ? std::ssize(in)
                            : overlap == 3                      ? 1
                            : call.kind == Kind::kReduceScatter ? own_part
                                                                : 0;
      const std::span out(memory + shift, wanted[pe].size());
      for (std::vector<Ints>* const outputs : {&results, &repeated}) {  // The same input again may take another way.
        std::copy(call.inputs[pe].begin(), call.inputs[pe].end(), in.begin());
        call.run(world, out, in);
        (*outputs)[pe].assign(out.begin(), out.end());
        std::fill_n(memory, size, -1);  // No peer may still be reading it.
      }
    };
    run(call.pes, body, {.workspace_bytes = draw_from<int64_t>({size / 8 + 1024, 1 << 26})});
    RC_ASSERT(std::equal(results.begin(), results.end(), wanted.begin()));
    RC_ASSERT(std::equal(repeated.begin(), repeated.end(), wanted.begin()));
  });
}

template <class T>
void check_reductions(const Team& world, std::size_t count) {
  constexpr bool kHalf = !std::is_arithmetic_v<T>;
  using Wide = std::conditional_t<kHalf, float, T>;
  const auto input = [&](int pe) {
    std::mt19937_64 random(pe);
    std::vector<T> values(count);
    for (T& value : values) {
      const auto bits = static_cast<int64_t>(random());
      value = static_cast<T>(std::is_integral_v<T> ? static_cast<Wide>(bits)
                                                   : static_cast<Wide>(static_cast<double>(bits) * 0x1p-60));
    }
    return values;
  };
  const auto apply = [](ReduceOp op, Wide a, Wide b) {
    using Ring = std::conditional_t<std::is_integral_v<T>, std::uint64_t, Wide>;
    if (op == ReduceOp::kSum) return static_cast<Wide>(static_cast<Ring>(a) + static_cast<Ring>(b));
    if (op == ReduceOp::kProduct) return static_cast<Wide>(static_cast<Ring>(a) * static_cast<Ring>(b));
    return op == ReduceOp::kMin ? std::min(a, b) : std::max(a, b);
  };
  const std::vector<T> inputs[] = {input(0), input(1), input(2)};
  for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax}) {
    std::vector<T> out(count);
    world.all_reduce(out, inputs[world.pe()], {op});
    for (std::size_t i = 0; i < out.size(); ++i) {
      const Wide want = apply(op, apply(op, Wide(inputs[0][i]), Wide(inputs[1][i])), Wide(inputs[2][i]));
      if (Wide(out[i]) != Wide(static_cast<T>(want)))
        throw std::runtime_error(std::string(name_of(dtype_of<T>())) + " is wrong");
    }
  }
}

template <class... Types>
void check_reductions_of(const Team& world) {
  for (const std::size_t count : {301, 8301})
    (check_reductions<Types>(world, count), ...);  // In one step, and in shares.
}

TEST(Reductions, EveryTypeAndOperationGoesInPeOrderAndRoundsOnce) {
  for (const std::string& isa : machine_info().isas) {
    EXPECT_NO_THROW(
        run_threads(3,
                    check_reductions_of<float, double, Float16, BFloat16, std::int8_t, std::uint8_t, std::int16_t,
                                        std::uint16_t, std::int32_t, std::uint32_t, std::int64_t, std::uint64_t>,
                    {.isa = isa}));
  }
}

TEST(Reductions, EveryAlgorithmAddsInPeOrder) {
  run_threads(3, [](Team& world) {
    for (const int64_t count : {1, 2000, 9001, 300001}) {
      std::vector<float> values(count, std::array{1e8F, -1e8F, 1.F}[world.pe()]);
      world.all_reduce(values, values);
      EXPECT_EQ(std::count(values.begin(), values.end(), 1.F), count);
    }
  });
}

TEST(Reductions, MinAndMaxKeepANaNFromAnyPe) {
  run_threads(3, [](Team& world) {
    for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
      std::vector<float> values = {1, 2, 3, 4};
      values[world.pe()] = NAN;
      world.all_reduce(values, values, {op});
      EXPECT_THAT(values, ElementsAre(testing::IsNan(), testing::IsNan(), testing::IsNan(), 4));
    }
  });
}

TEST_P(Collectives, BackToBackCallsOnTwoTeamsAreAllRight) {
  const int calls = (std::string(GetParam()) == "shm" ? 100000 : 2000) / kSlowdown;
  const auto body = [&](Team& world) {
    const Team reversed = *world.split(0, -world.pe());
    std::mt19937 random(world.pe());
    for (int call = 0; call < calls; ++call) {
      if (random() % 500 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 600));
      Ints values(call % 97 == 0 ? 9000 : call % 7 == 0 ? 700 : call % 11 == 0 ? 2100 : 3, call + world.pe());
      (call % 5 == 0 ? reversed : world).all_reduce(values, values);
      if (std::count(values.begin(), values.end(), 3 * call + 3) != std::ssize(values))
        throw std::runtime_error("a wrong sum");
    }
  };
  EXPECT_NO_THROW(run(3, body, {.workspace_bytes = 4096}));
}

TEST_P(Collectives, AnAllToAllMayBeInPlaceOnOnePeAlone) {
  run(3, [](Team& world) {
    constexpr int kPart = 100000;
    Ints in(std::size_t{3} * kPart);
    Ints apart(in.size());
    std::iota(in.begin(), in.end(), 1000000 * world.pe());
    Ints& out = world.pe() == 1 ? in : apart;
    world.all_to_all(out, in);
    for (int i = 0; i < 3 * kPart; ++i) ASSERT_EQ(out[i], 1000000 * (i / kPart) + kPart * world.pe() + i % kPart);
  });
}

TEST_P(Collectives, BadOrUnequalArgumentsAreErrorsOnAll) {
  run(2, [](Team& world) {
    const bool second = world.pe() == 1;
    Ints four(4, 1);
    Ints five(5);
    std::vector<float> floats(4);
    const auto fails = [&](const std::function<void()>& call, ErrorCode code, const std::vector<std::string>& phrases) {
      expect_error(call, code, 1, phrases);
      EXPECT_THAT(four, testing::Each(1));
    };
    const ErrorCode unequal = ErrorCode::kMismatch;
    const ErrorCode bad = ErrorCode::kInvalidArgument;
    fails([&] { second ? world.all_reduce(five, five) : world.all_reduce(four, four); }, unequal,
          {"count=4", "count=5"});
    fails([&] { second ? world.all_reduce(floats, floats) : world.all_reduce(four, four); }, unequal,
          {"int32", "fp32"});
    fails([&] { world.all_reduce(four, four, {second ? ReduceOp::kMax : ReduceOp::kSum}); }, unequal,
          {"op=sum", "op=max"});
    fails([&] { world.broadcast(four, world.pe()); }, unequal, {"root=0", "root=1"});
    fails([&] { second ? world.barrier() : world.all_to_all(four, four); }, unequal, {"all_to_all", "barrier"});
    fails(
        [&] {
          world.all_gather(four, std::span(five).first(1), {second ? Counts{3, 1} : Counts{1, 3}});
        },
        unequal, {"[1, 3]", "[3, 1]"});
    fails(
        [&] {
          world.all_to_all(four, five, {Counts{2, 3}, Counts{2, 2}});
        },
        unequal, {"expects 2 elements from PE 0, which sends 3"});
    fails([&] { world.all_reduce(second ? five : four, four); }, bad, {"out has 5 elements, expected 4"});
    fails([&] { world.reduce_scatter(std::span(four).first(2), second ? five : four); }, bad,
          {"5 elements, which 2 PEs cannot share"});
    fails(
        [&] {
          world.reduce_scatter(std::span(five).first(2), four, {.counts = Counts{2, second ? -2 : 2}});
        },
        bad, {"count -2"});
    fails([&] { world.reduce(four, four, second ? 2 : 0); }, bad, {"root 2"});
    fails([&] { world.broadcast({four.data(), {2}, {second ? 2 : 1}}, 0); }, bad, {"strides [2]", "contiguous"});
    world.all_reduce(four, four);
    EXPECT_THAT(four, testing::Each(2));
  });
}

}  // namespace
}  // namespace symfuse::test
