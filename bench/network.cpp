// Over TLS: the collectives beside Open MPI's unencrypted ones and the ceiling, and the fused operators beside their
// own steps in sequence on a slow link. It shapes the loopback interface, so it runs only in a network namespace of its
// own: run.py makes one.

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>
#include <stdexcept>

#include "cipher_and_socket.h"
#include "mpi_job.h"

namespace bench {
namespace {

using symfuse::DType;
using symfuse::Team;
using Step = std::function<void()>;

/// Limits the link, which both directions share, while it lives.
class SlowLink {
 public:
  SlowLink(const Team& world, double bytes_per_second) : world_(world) {
    const std::string rate = std::to_string(static_cast<int64_t>(bytes_per_second));
    if (shape("replace dev lo root tbf burst 128kb limit 32mb rate " + rate + "bps") != 0)
      throw std::runtime_error("tc failed");
    world_.barrier();
  }
  SlowLink(const SlowLink&) = delete;
  SlowLink& operator=(const SlowLink&) = delete;
  ~SlowLink() { shape("del dev lo root"); }

 private:
  int shape(const std::string& words) const {
    // NOLINTNEXTLINE(bugprone-command-processor): the words are this program's own.
    return world_.pe() == 0 ? std::system(("tc qdisc " + words).c_str()) : 0;
  }

  const Team& world_;
};

/// The median of a few calls, on the slowest PE.
double seconds_of(const Team& world, const Step& step) {
  std::vector<double> times(5);
  for (double& time : times) {
    world.barrier();
    const auto start = std::chrono::steady_clock::now();
    step();
    time = symfuse::Seconds(std::chrono::steady_clock::now() - start).count();
  }
  world.all_reduce(times, times, {symfuse::ReduceOp::kMax});
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

/// Compares on a link that takes as long for `transfer` as `compute` takes.
void on_a_matching_link(const Team& world, const std::string& name, const Step& fused, const Step& in_sequence,
                        const Step& compute, const Step& transfer) {
  in_sequence();
  std::vector<int64_t> bytes = {-symfuse::network_traffic(world).bytes};
  transfer();
  bytes[0] += symfuse::network_traffic(world).bytes;
  world.all_reduce(bytes, bytes);
  const SlowLink link(world, static_cast<double>(bytes[0]) / seconds_of(world, compute));
  measure(world, {name + ", on a link as slow as the compute",
                  "us",
                  repeated("symfuse", 1, fused),
                  {{repeated("its steps in sequence", 1, in_sequence)},
                   {repeated("the compute alone", 1, compute)},
                   {repeated("the transfer alone", 1, transfer)}}});
}

void matmul(const Team& world, const Team& alone, int64_t m, int64_t k, int64_t n) {
  const Buffer a_data = Buffer::random(DType::kFloat16, m * k, world.pe());
  const Buffer b_data = Buffer::random(DType::kFloat16, k * n, world.pe() + 100, 0.03);
  const Buffer partial_data(m * n * 4);
  const Buffer out_data(m * n * 4);
  const symfuse::ConstTensorView a(a_data.data(), DType::kFloat16, {m, k});
  const symfuse::PackedMatrix b(world, {b_data.data(), DType::kFloat16, {k, n}});
  const symfuse::TensorView partial(partial_data.data<float>(), {m, n});
  const symfuse::TensorView out(out_data.data<float>(), {m / world.size(), n});
  const Step compute = [&] { symfuse::matmul_reduce_scatter(alone, partial, a, b); };
  const Step transfer = [&] { world.reduce_scatter(out, partial); };
  on_a_matching_link(
      world, "matmul + reduce-scatter, " + std::to_string(m) + " x " + std::to_string(k) + " x " + std::to_string(n),
      [&] { symfuse::matmul_reduce_scatter(world, out, a, b); }, [&] { compute(), transfer(); }, compute, transfer);
}

struct MoeShape {
  std::string name;
  int64_t tokens, hidden, intermediate, experts, slots;
};

void moe(const Team& world, const Team& alone, const MoeShape& shape) {
  constexpr DType kType = DType::kBFloat16;
  const int64_t tokens = shape.tokens;
  const int64_t hidden = shape.hidden;
  const int64_t held = shape.experts / world.size();
  const Buffer matrices = Buffer::random(kType, held * 2 * shape.intermediate * hidden, world.pe(), 0.02);
  const symfuse::MoeWeights weights{{{matrices.data(), kType, {held, 2 * shape.intermediate, hidden}}},
                                    {{matrices.data(), kType, {held, hidden, shape.intermediate}}}};
  symfuse::MoeLayer layer(world, {shape.experts, hidden, shape.intermediate, kType}, weights);
  symfuse::MoeLayer own_experts(alone, {held, hidden, shape.intermediate, kType}, weights);
  symfuse::Dispatcher dispatcher(world, {shape.experts, hidden, kType});

  std::vector<int64_t> id_data;
  std::vector<int64_t> experts(shape.experts);
  std::iota(experts.begin(), experts.end(), 0);
  for (std::mt19937_64 random(world.pe()); std::ssize(id_data) < tokens * shape.slots;) {
    std::sample(experts.begin(), experts.end(), std::back_inserter(id_data), shape.slots, random);
  }
  const Buffer x_data = Buffer::random(kType, tokens * hidden, world.pe());
  const Buffer out_data(tokens * hidden * 2);
  const float one = 1;
  const symfuse::ConstTensorView x(x_data.data(), kType, {tokens, hidden});
  const symfuse::ConstTensorView ids(id_data.data(), {tokens, shape.slots});
  const symfuse::ConstTensorView slot_weights(&one, {tokens, shape.slots}, {0, 0});
  const symfuse::TensorView out(out_data.data(), kType, {tokens, hidden});

  symfuse::Dispatched rows = dispatcher.dispatch(x, ids);
  std::vector<int64_t> expert_of_row;
  for (int64_t expert = 0; expert < held; ++expert) expert_of_row.resize(rows.expert_offsets[expert + 1], expert);
  const int64_t count = std::ssize(expert_of_row);
  const Buffer result_data(count * hidden * 2);
  const symfuse::TensorView results(result_data.data(), kType, {count, hidden});
  const Step dispatch = [&] { rows = dispatcher.dispatch(x, ids); };
  const Step compute = [&] {
    own_experts.forward(results, rows.tokens, {expert_of_row.data(), {count, 1}}, {&one, {count, 1}, {0, 0}});
  };
  const Step combine = [&] { dispatcher.combine(out, results, slot_weights); };
  on_a_matching_link(
      world, "MoE layer, " + shape.name, [&] { layer.forward(out, x, ids, slot_weights); },
      [&] { dispatch(), compute(), combine(); }, compute, [&] { dispatch(), combine(); });
}

/// The collectives that only move bytes, one way or both, beside the ceiling for as many.
void against_the_ceiling(const Team& world) {
  CipherAndSocket link(world);
  for (const int64_t mebibytes : {1, 4, 64}) {
    const int64_t bytes = mebibytes << 20;
    const Buffer buffer = Buffer::random(DType::kInt8, 2 * bytes, world.pe());
    const std::span all(buffer.data<std::uint8_t>(), 2 * bytes);
    const std::span own = all.subspan(world.pe() * bytes, bytes);
    const std::span other = all.subspan((1 - world.pe()) * bytes, bytes);
    const auto compare = [&](const std::string& name, const Step& ours, std::size_t sent, std::size_t received) {
      const int calls = static_cast<int>(64 / mebibytes);
      const auto plain = [&] {
        link.exchange(std::as_bytes(own.first(sent)), std::as_writable_bytes(other.first(received)));
      };
      measure(world, {name + " over TLS, " + std::to_string(mebibytes) + " MiB",
                      "us",
                      repeated("symfuse", calls, ours),
                      {{repeated("the cipher and a plain socket", calls, plain)}}});
    };
    const bool is_root = world.pe() == 0;
    compare(
        "all_gather in place", [&] { world.all_gather(all, own); }, bytes, bytes);
    compare(
        "broadcast", [&] { world.broadcast(all.first(bytes), 0); }, is_root ? bytes : 0, is_root ? 0 : bytes);
  }
}

/// Whether no interface but loopback has been brought up, as in a new network namespace.
bool has_network_to_itself() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return false;
  bool alone = true;
  for (const ifaddrs* next = first; next != nullptr; next = next->ifa_next) {
    alone = alone && (next->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP;
  }
  ::freeifaddrs(first);
  return alone;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_under_mpi([&](const Team& world) {
    if (!has_network_to_itself()) throw std::runtime_error("run this through bench/run.py, in a network namespace");
    const Team alone = *world.split(world.pe());
    sweep_collectives(world, mpi_library("Open MPI", world.size()), " over TCP", {argv + 1, argv + argc});
    if (wanted(argc, argv, "ceiling")) against_the_ceiling(world);
    if (wanted(argc, argv, "matmul")) matmul(world, alone, 1792, 768, 1280);
    if (wanted(argc, argv, "moe")) {
      moe(world, alone, {"64 experts, top 8, 256 tokens", 256, 2048, 768, 64, 8});
      moe(world, alone, {"8 experts, top 2, 1024 tokens", 1024, 2048, 768, 8, 2});
    }
  });
}
