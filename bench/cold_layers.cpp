#include "cold_layers.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <map>
#include <stdexcept>

namespace bench {
namespace {

using symfuse::DType;
using symfuse::Team;

constexpr int kWakingCalls = 2;

DType token_type(Format format) { return format == Format::kInt8 ? DType::kBFloat16 : DType::kFloat32; }

/// Random rows of weights. Matrix i begins at row i, so that any number of matrices, all different, take the memory of
/// one until they are packed.
class Rows {
 public:
  Rows(Format format, int64_t matrices, int64_t outputs, int64_t inputs)
      : format_(format),
        outputs_(outputs),
        row_bytes_(format == Format::kInt8 ? inputs : inputs / kBlockInputs * kBlockBytes),
        codes_(Buffer::random(DType::kInt8, (matrices + outputs) * row_bytes_, inputs)),
        scales_(Buffer::random(DType::kFloat32, matrices + outputs, inputs, 3e-4F)) {
    if (format != Format::kQ4K) return;
    // A block of Q4_K opens with the factors of its scales and of its minima. These centre the values on zero.
    const symfuse::Float16 factors[] = {symfuse::Float16(8e-5F), symfuse::Float16(7.5F * 8e-5F)};
    for (int64_t block = 0; block < (matrices + outputs) * row_bytes_; block += kBlockBytes)
      std::memcpy(codes_.data() + block, factors, sizeof factors);
  }

  static double bytes_per_weight(Format format) {
    return format == Format::kInt8 ? 1 : 1.0 * kBlockBytes / kBlockInputs;
  }

  symfuse::Weight matrix(int64_t index) const { return weight(index, {outputs_, row_bytes_}, {row_bytes_, 1}); }

  symfuse::Weight stack(int64_t first, int64_t count) const {
    return weight(first, {count, outputs_, row_bytes_}, {row_bytes_, row_bytes_, 1});
  }

 private:
  static constexpr int64_t kBlockInputs = 256;
  static constexpr int64_t kBlockBytes = 144;

  symfuse::Weight weight(int64_t first, const symfuse::Dims& shape, const symfuse::Dims& strides) const {
    const std::byte* const codes = codes_.data() + first * row_bytes_;
    if (format_ == Format::kQ4K) return {.data = {codes, DType::kUInt8, shape, strides}, .format = name_of(format_)};
    const float* const scales = scales_.data<float>() + first;
    return {{codes, DType::kInt8, shape, strides},
            shape.rank() == 2 ? symfuse::ConstTensorView(scales, {outputs_})
                              : symfuse::ConstTensorView(scales, {shape[0], outputs_}, {1, 1})};
  }

  Format format_;
  int64_t outputs_;
  int64_t row_bytes_;
  Buffer codes_;
  Buffer scales_;
};

/// Outputs of NaNs or of zeros would have equal digests whatever the layers did, so they are an error.
std::optional<std::size_t> digest_of(const symfuse::ConstTensorView& out) {
  const int64_t count = out.size(0) * out.size(1);
  if (count == 0) return {};
  double size = 0;
  for (int64_t i = 0; i < out.size(1); ++i) {
    size += std::abs(out.dtype() == DType::kFloat32
                         ? static_cast<const float*>(out.data())[i]
                         : static_cast<float>(static_cast<const symfuse::BFloat16*>(out.data())[i]));
  }
  if (!std::isnormal(size)) throw std::runtime_error("the first token's output has the norm " + std::to_string(size));
  return std::hash<std::string_view>()(
      {static_cast<const char*>(out.data()), static_cast<std::size_t>(count * size_of(out.dtype()))});
}

/// The slowest PE's seconds for `body`.
double time_on_all(const Team& world, const std::function<void()>& body) {
  world.barrier();
  const auto start = std::chrono::steady_clock::now();
  body();
  double seconds = symfuse::Seconds(std::chrono::steady_clock::now() - start).count();
  world.all_reduce({&seconds, {1}}, {&seconds, {1}}, {symfuse::ReduceOp::kMax});
  return seconds;
}

int64_t own_tokens(const Team& world, TokensOn tokens_on, int64_t tokens) {
  return tokens_on == TokensOn::kEveryPe || world.pe() == 0 ? tokens : 0;
}

class MoeCycle {
 public:
  MoeCycle(const Team& world, Format format, TokensOn tokens_on, const symfuse::Placement& placement, int layers)
      : world_(world), tokens_on_(tokens_on) {
    shape_.dtype = token_type(format);
    const Rows gate_up(format, shape_.experts, 2 * shape_.intermediate, shape_.hidden);
    const Rows down(format, shape_.experts, shape_.hidden, shape_.intermediate);
    Experts experts;
    experts.arithmetic = symfuse::Arithmetic::kNarrow;
    if (const std::vector<int64_t> held = symfuse::local_experts(world, shape_.experts, placement); !held.empty())
      experts.weights = {gate_up.stack(held[0], std::ssize(held)), down.stack(held[0], std::ssize(held))};
    for (int i = 0; i < layers; ++i)
      layers_.push_back(make_layer(world, shape_, experts, format == Format::kQ4K, placement));
  }

  Sample sample(int64_t tokens, int calls) {
    const std::vector<Call> waking = plan(1, kWakingCalls);
    const std::vector<Call> timed = plan(tokens, calls);
    run(waking);
    int64_t bytes = 0;
    const double seconds = time_on_all(world_, [&] { bytes = run(timed); });
    world_.all_reduce({&bytes, {1}}, {&bytes, {1}});
    return {seconds, bytes, digest_of(timed.back().batch.out())};
  }

 private:
  struct Call {
    symfuse::MoeLayer& layer;
    Batch batch;
  };

  /// Each layer has its own batch, since a batch knows which experts have gone unused the longest.
  std::vector<Call> plan(int64_t tokens, int calls) {
    if (!batches_.contains(tokens))
      batches_[tokens].assign(layers_.size(), Batch(shape_, own_tokens(world_, tokens_on_, tokens)));
    std::vector<Call> planned;
    for (int call = 0; call < calls; ++call, next_ = (next_ + 1) % layers_.size()) {
      Batch& batch = batches_[tokens][next_];
      batch.reroute();
      planned.push_back({layers_[next_], batch});
    }
    return planned;
  }

  int64_t run(const std::vector<Call>& calls) const {
    int64_t bytes = 0;
    for (const auto& [layer, batch] : calls)
      bytes += batch.forward(layer, {.same_tokens = tokens_on_ == TokensOn::kEveryPe}).weight_bytes_read;
    return bytes;
  }

  Team world_;
  TokensOn tokens_on_;
  MoeShape shape_ = kManyExperts;
  std::vector<symfuse::MoeLayer> layers_;
  std::map<int64_t, std::vector<Batch>> batches_;  ///< By the number of tokens, and then by layer.
  std::size_t next_ = 0;
};

class LinearCycle {
 public:
  LinearCycle(const Team& world, Format format, TokensOn tokens_on, int64_t size, int64_t bytes)
      : world_(world), tokens_on_(tokens_on), type_(token_type(format)), size_(size) {
    const int64_t layers = bytes / std::lround(Rows::bytes_per_weight(format) * static_cast<double>(size * size)) + 1;
    const Rows rows(format, layers, size, size);
    for (int64_t i = 0; i < layers; ++i)
      layers_.emplace_back(world, rows.matrix(i),
                           symfuse::LinearConfig{.quantize_activations = format == Format::kQ4K,
                                                 .arithmetic = symfuse::Arithmetic::kNarrow});
  }

  Sample sample(int64_t tokens, int calls) {
    if (tokens > room_) {
      room_ = tokens;
      x_ = Buffer::random(type_, tokens * size_, 0);
      out_ = Buffer(tokens * size_ * size_of(type_));
    }
    run(1, kWakingCalls);
    const double seconds = time_on_all(world_, [&] { run(tokens, calls); });
    return {.seconds = seconds, .digest = digest_of(view(out_, tokens))};
  }

 private:
  symfuse::TensorView view(const Buffer& buffer, int64_t tokens) const {
    return {buffer.data(), type_, {own_tokens(world_, tokens_on_, tokens), size_}};
  }

  void run(int64_t tokens, int calls) {
    for (int call = 0; call < calls; ++call, next_ = (next_ + 1) % layers_.size())
      layers_[next_].forward(view(out_, tokens), view(x_, tokens), {.same_tokens = tokens_on_ == TokensOn::kEveryPe});
  }

  Team world_;
  TokensOn tokens_on_;
  DType type_;
  int64_t size_;
  std::vector<symfuse::Linear> layers_;
  int64_t room_ = 0;  ///< In tokens, of the next two.
  Buffer x_{0};
  Buffer out_{0};
  std::size_t next_ = 0;
};

}  // namespace

std::string name_of(Format format) { return format == Format::kInt8 ? "int8" : "q4_k"; }

std::optional<Format> format_named(const std::string& name) {
  for (const Format format : {Format::kInt8, Format::kQ4K}) {
    if (name_of(format) == name) return format;
  }
  return {};
}

Sampler cold_moe_layers(const Team& world, Format format, TokensOn tokens_on, const symfuse::Placement& placement,
                        int layers) {
  return std::bind_front(&MoeCycle::sample, std::make_shared<MoeCycle>(world, format, tokens_on, placement, layers));
}

Sampler cold_linear_layers(const Team& world, Format format, TokensOn tokens_on, int64_t size, int64_t bytes) {
  return std::bind_front(&LinearCycle::sample, std::make_shared<LinearCycle>(world, format, tokens_on, size, bytes));
}

Sampler cold_attention(const Team& world, const AttentionShape& shape, int64_t context) {
  const auto caches = std::make_shared<ColdCaches>(world, shape, symfuse::KvType::kF16, context);
  return [=](int64_t tokens, int calls) {
    for (int call = 0; call < kWakingCalls; ++call) caches->attend(1, context);
    symfuse::TensorView out;
    const double seconds = time_on_all(world, [&] {
      for (int call = 0; call < calls; ++call) out = caches->attend(tokens, context);
    });
    return Sample{.seconds = seconds, .digest = digest_of({out.data(), out.dtype(), {tokens, out.stride(0)}})};
  };
}

}  // namespace bench
