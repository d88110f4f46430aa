// One PE of a job in which some PEs are neighbours and others are not, which no test within one host can make. It
// checks the calls that the workloads do not reach, on the whole job and on teams within and across the hosts.

#include <cstdio>
#include <numeric>
#include <stdexcept>
#include <vector>

#include <symfuse/symfuse.h>

namespace {

using std::int64_t;
using Ints = std::vector<int>;

int value(int pe, int64_t index) { return static_cast<int>(index % 1009) * (pe + 1) + pe; }

template <class Wanted>
void check(const char* call, const Ints& got, Wanted wanted) {
  for (int64_t i = 0; i < std::ssize(got); ++i) {
    if (got[i] != wanted(i))
      throw std::runtime_error(std::string(call).append(" is wrong at ").append(std::to_string(i)));
  }
}

void check_collectives(const symfuse::Team& team, int64_t count) {
  const int me = team.pe();
  const int last = team.size() - 1;
  Ints whole(count * team.size());
  Ints out(whole.size());
  Ints part(count);
  for (int64_t i = 0; i < std::ssize(whole); ++i) whole[i] = value(me, i);
  const auto sum = [&](int64_t i) {
    int total = 0;
    for (int pe = 0; pe <= last; ++pe) total += value(pe, i);
    return total;
  };
  team.all_gather(out, std::span(whole).first(count));
  check("all_gather", out, [&](int64_t i) { return value(static_cast<int>(i / count), i % count); });
  team.all_to_all(out, whole);
  check("all_to_all", out, [&](int64_t i) { return value(static_cast<int>(i / count), me * count + i % count); });
  team.reduce_scatter(part, whole);
  check("reduce_scatter", part, [&](int64_t i) { return sum(me * count + i); });
  team.reduce(out, whole, last);
  if (me == last) check("reduce", out, sum);
  out = whole;
  team.all_reduce(out, out);
  check("all_reduce", out, sum);
  team.broadcast(whole, last);
  check("broadcast", whole, [&](int64_t i) { return value(last, i); });
}

/// Under every placement, against a team of one. PE 1 has no tokens of its own.
void check_layers(const symfuse::Team& team, const symfuse::Team& alone) {
  constexpr int64_t kWidth = 200;
  constexpr int64_t kTokens = 500;
  std::vector<float> values(kTokens * kWidth + kWidth);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(value(6, i) % 61 - 30) / 100;
  Ints ids(2 * kTokens + team.size());
  for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = value(4, i) % 7 % 3;
  const auto matrix = [&](int64_t first, int64_t rows) { return symfuse::Weight{{&values[first], {rows, kWidth}}}; };
  const auto outputs = [&](const symfuse::Team& on, const symfuse::Placement& placement, bool same) {
    const int first = same ? 0 : team.pe();
    const int64_t tokens = first == 1 ? 0 : kTokens;
    const symfuse::ConstTensorView x(&values[first], {tokens, kWidth});
    std::vector<float> out(2 * kTokens * kWidth);
    symfuse::MoeLayer::load(on, {3, kWidth, kWidth, symfuse::DType::kFloat32, {}, placement},
                            [&](int64_t expert) {
                              return symfuse::MoeWeights{matrix(expert, 2 * kWidth), matrix(expert + 3, kWidth)};
                            })
        .forward({out.data(), x.shape()}, x, {&ids[first], {tokens, 2}}, {values.data(), {tokens, 2}},
                 {.same_tokens = same});
    symfuse::Linear(on, matrix(0, kWidth)).forward({&out[kTokens * kWidth], x.shape()}, x, {same});
    return out;
  };
  for (const bool same : {false, true}) {
    const std::vector<float> wanted = outputs(alone, {}, same);
    for (const int size : {1, 2, team.size()}) {
      if (outputs(team, symfuse::Placement::sliced(size), same) != wanted)
        throw std::runtime_error("the layers are wrong in groups of " + std::to_string(size));
    }
  }
}

/// Neighbours add with their own CPUs, and the others through the target's.
void check_atomics(const symfuse::Team& world) {
  const auto counter = world.alloc<int>(1);
  for (int i = 0; i < 500; ++i) world.atomic_add(counter, 1, 0);
  world.barrier();
  check("atomic_add", {world.atomic_fetch(counter, 0)}, [&](int64_t /*i*/) { return 500 * world.size(); });
}

}  // namespace

int main() try {
  const symfuse::Team world = symfuse::init();
  for (const symfuse::Team& team : {world, *world.split(world.pe() / 2), *world.split(world.pe() % 2)}) {
    for (const int64_t count : {1, 700, 9000, 100003}) check_collectives(team, count);
  }
  const symfuse::Team alone = *world.split(world.pe());
  check_layers(world, alone);
  check_layers(*world.split(0, world.pe() % 2, {.workspace_bytes = 1 << 18}), alone);  // Its groups span the hosts.
  check_atomics(world);
  world.close();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
