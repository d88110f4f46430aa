#include "ops/attention_model.h"

#include <numeric>

#include "support/attention.h"
#include "support/properties.h"

namespace symfuse::test {
namespace {

const std::vector<DType> kFloatTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

/// Half of them lie beside a multiple of a vector, a panel, a chunk, or a round of all shards or stripes.
int64_t draw_length(int64_t longest) {
  if (draw(0, 1) == 0) return draw(0, longest);
  const int64_t step = draw_from<int64_t>({16, 64, 128, 128, 256, 4096, 32768});
  return std::min(longest, step * draw(1, 3) + draw(-1, 1));
}

/// Mostly without gaps. Else with a few long ones, or with many short ones.
std::vector<int64_t> draw_positions(int64_t count) {
  std::vector<int64_t> positions = run_of(draw_from<int64_t>({0, 0, 0, 100, 32700, 5'000'000}), count);
  const auto [one_in, longest] =
      draw_from<std::pair<int, int>>({{0, 0}, {0, 0}, {0, 0}, {150, 40000}, {9, 3}, {1, 40}});
  std::mt19937_64 random(draw(0, 1000));
  for (int64_t i = 0, skipped = 0; one_in > 0 && i < count; ++i)
    positions[i] += skipped += random() % one_in == 0 ? static_cast<int64_t>(random() % longest) : 0;
  return positions;
}

KvCacheConfig draw_config(bool is_long) {
  KvCacheConfig config{.kv_heads = draw(1, is_long ? 2 : 5), .key_type = draw_from(kKvTypes)};
  config.latent = draw(0, 4) == 0;
  config.value_type = config.latent || draw(0, 1) == 0 ? config.key_type : draw_from(kKvTypes);
  const auto draw_size = [&](KvType type, int64_t most) {
    const int64_t size = draw(0, 1) == 0 ? draw(1, 70) : draw_from<int64_t>({64, 80, 128, 192, 256, 512, 576});
    const int64_t step = type == KvType::kQ8_0 || type == KvType::kQ4_0 ? 32 : 1;
    return (std::min(size, most) + step - 1) / step * step;
  };
  config.key_size = draw_size(config.key_type, is_long ? 32 : 576);
  config.value_size = draw_size(*config.value_type, config.latent ? config.key_size : is_long ? 32 : 576);
  return config;
}

}  // namespace

std::vector<int64_t> run_of(int64_t first, int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

AttentionCase::AttentionCase(const KvCacheConfig& config, int64_t group, std::vector<Text> texts, std::uint64_t seed)
    : config(config), texts(std::move(texts)), random(seed) {
  int64_t tokens = 0;
  int64_t count = 0;
  for (const Text& text : this->texts) tokens += text.queries, count += std::ssize(text.positions);
  this->config.capacity = 2 * count + 1;
  rows = run_of(0, count);
  q = Values::random(DType::kFloat32, {tokens, config.kv_heads * group, config.key_size}, random);
  k = Values::random(DType::kFloat32, {count, config.kv_heads, config.key_size}, random);
  if (!config.latent) v = Values::random(DType::kFloat32, {count, config.kv_heads, value_size()}, random);
}

AttentionCase AttentionCase::drawn(int64_t longest) {
  const bool is_long = longest > 1000;
  const int64_t group = draw_from<int64_t>(is_long ? std::vector<int64_t>{1, 3} : std::vector<int64_t>{1, 2, 7, 8, 16});
  std::vector<Text> texts(draw(1, is_long ? 2 : 3));
  for (Text& text : texts)
    text = {draw(0, 2) > 0 || is_long ? draw(0, 4) : draw(5, 70 / group + 5), draw_positions(draw_length(longest))};
  AttentionCase drawn(draw_config(is_long), group, texts, draw(0, 1000));
  std::mt19937_64& random = drawn.random;

  // At 100 the scores reach 300 and more.
  const auto deviation = draw_from<float>({1, 1, 4, 100});
  drawn.q = Values::random(draw_from(kFloatTypes), drawn.q.view().shape(), random, deviation);
  const auto outlier = draw_from<float>({1, 1, 30, 300});
  for (int64_t i = 0; i < drawn.k.count(); i += drawn.config.key_size) drawn.k.set(i, outlier * drawn.k[i]);

  drawn.variants.causal = draw(0, 3) > 0;
  if (draw(0, 2) == 0) drawn.variants.window = 1 + draw_length(longest);
  if (draw(0, 3) == 0) drawn.variants.scale = draw_from<float>({-0.1, 0, 0.3});
  if (draw(0, 3) == 0) drawn.variants.soft_cap = draw_from<float>({2, 50, 1e4});
  if (draw(0, 3) == 0) drawn.sinks = Values::random(draw_from(kFloatTypes), {drawn.heads()}, random, 3);
  if (draw(0, 3) == 0) {
    drawn.slopes = Values(DType::kFloat32, {drawn.heads()});
    for (int64_t head = 0; head < drawn.heads(); ++head)
      drawn.slopes.set(head, std::exp2(-static_cast<float>(head % 9)));
  }
  if (draw(0, 2) == 0) {
    const DType type = draw(0, 1) == 0 ? DType::kUInt8 : draw_from(kFloatTypes);
    drawn.add_mask(type, draw(0, 2) == 0, draw_from<double>({0.002, 0.03, 0.3, 0.9, 1}));
  }
  return drawn;
}

int64_t AttentionCase::longest() const {
  int64_t most = 0;
  for (const Text& text : texts) most = std::max(most, std::ssize(text.positions));
  return most;
}

void AttentionCase::add_mask(DType type, bool by_head, double kept) {
  const bool in_bytes = type == DType::kUInt8;
  mask = Values::random(in_bytes ? DType::kFloat32 : type, {by_head ? heads() : 1, q.size(0), longest()}, random);
  for (int64_t i = 0; i < mask.count(); ++i) {
    const bool is_kept = std::bernoulli_distribution(kept)(random);
    if (in_bytes) mask_bytes.push_back(is_kept ? 1 + i % 255 : 0);
    if (in_bytes || !is_kept) mask.set(i, is_kept ? 0 : -kInfinity);
  }
}

KvCache AttentionCase::filled_cache(const Team& team) const {
  KvCache cache(team, config);
  std::vector<int64_t> positions;
  for (const Text& text : texts) positions.insert(positions.end(), text.positions.begin(), text.positions.end());
  cache.write(rows, positions, k.view(), config.latent ? ConstTensorView() : v.view());
  return cache;
}

std::vector<Sequence> AttentionCase::sequences() const {
  std::vector<Sequence> all;
  std::size_t first = 0;
  for (const Text& text : texts) {
    all.push_back({text.queries, std::span(rows).subspan(first, text.positions.size())});
    first += text.positions.size();
  }
  return all;
}

AttentionOptions AttentionCase::options() const {
  AttentionOptions all = variants;
  if (slopes.count() > 0) all.slopes = slopes.view();
  if (sinks.count() > 0) all.sinks = sinks.view();
  if (mask.count() > 0)
    all.mask = mask_bytes.empty() ? mask.view() : ConstTensorView(mask_bytes.data(), mask.view().shape());
  return all;
}

Values AttentionCase::attend(const KvCache& cache) const {
  Values out(DType::kFloat32, {q.size(0), heads(), value_size()});
  out.fill(NAN);
  cache.attend(out.view(), q.view(), sequences(), options());
  return out;
}

Values AttentionCase::attend_alone(const KvCache& cache, std::size_t text, int64_t query) const {
  int64_t token = query;
  int64_t first = 0;
  for (const Text& earlier : std::span(texts).first(text))
    token += earlier.queries, first += std::ssize(earlier.positions);
  const int64_t count = std::max<int64_t>(0, std::ssize(texts[text].positions) - texts[text].queries + query + 1);
  AttentionOptions own = options();
  if (const ConstTensorView whole = own.mask; mask.count() > 0) {
    own.mask = {static_cast<const std::byte*>(whole.data()) + token * longest() * size_of(whole.dtype()),
                whole.dtype(),
                {whole.size(0), 1, count},
                whole.strides()};
  }
  Values out(DType::kFloat32, {1, heads(), value_size()});
  cache.attend(out.view(), q.take({token}).view(), {{1, std::span(rows).subspan(first, count)}}, own);
  return out;
}

double AttentionCase::error_of(const Values& out, const KvCache& cache) const {
  const int64_t size = config.key_size;
  std::vector<float> keys(k.count());
  std::vector<float> values(v.count());
  cache.read({keys.data(), k.view().shape()},
             config.latent ? TensorView() : TensorView(values.data(), v.view().shape()), rows);
  const double scale = variants.scale.value_or(1 / std::sqrt(size));
  const int64_t group = heads() / config.kv_heads;

  double worst = 0;
  int64_t token = 0;
  int64_t first = 0;
  for (const auto& [queries, positions] : texts) {
    const int64_t count = std::ssize(positions);
    for (int64_t row = token * heads(); row < (token + queries) * heads(); ++row) {
      const int64_t head = row % heads();
      const int64_t entry = count - queries + row / heads() - token;
      const auto slot = [&](int64_t index) { return (first + index) * config.kv_heads + head / group; };
      std::vector<float> query(size);
      for (int64_t i = 0; i < size; ++i) query[i] = q[row * size + i];

      std::vector<double> scores(count, -kInfinity);
      double longest_product = 0;
      double top = -kInfinity;
      for (int64_t index = 0; index < count; ++index) {
        const int64_t distance = (entry >= 0 ? positions[entry] : positions[0] + entry) - positions[index];
        if ((variants.causal && distance < 0) || std::abs(distance) >= variants.window.value_or(kMaxPositions))
          continue;
        const float* const key = &keys[slot(index) * size];
        double score = scale * dot(query.data(), key, size);
        if (variants.soft_cap) score = *variants.soft_cap * std::tanh(score / *variants.soft_cap);
        if (slopes.count() > 0) score -= slopes[head] * static_cast<double>(std::abs(distance));
        if (mask.count() > 0) score += mask[(head % mask.size(0) * q.size(0) + row / heads()) * longest() + index];
        top = std::max(top, scores[index] = score);
        longest_product = std::max(longest_product, dot(key, key, size));
      }
      longest_product = std::abs(scale) * std::sqrt(longest_product * dot(query.data(), query.data(), size));
      const Attended exact = attend_exactly(
          scores, sinks.count() > 0 ? sinks[head] : -kInfinity, value_size(),
          [&](auto i) { return config.latent ? &keys[slot(i) * size] : &values[slot(i) * value_size()]; });

      // What fp32 loses of a score, then 16 bits of a score up to their bound, and of the weights and values.
      double allowed = 1e-6 + 2e-7 * (longest_product + (top == -kInfinity ? 0 : std::abs(top)));
      if (config.key_type != KvType::kF32) allowed += 2e-5 * std::min(longest_product, 270.);
      if (config.value_type.value_or(config.key_type) != KvType::kF32) allowed += 5e-4;
      for (int64_t i = 0; i < value_size(); ++i) {
        const double error = std::abs(out[row * value_size() + i] - exact.values[i]);
        worst = std::max(worst, std::isnan(error) ? kInfinity : error / (allowed * exact.magnitude + 1e-30));
      }
    }
    token += queries;
    first += count;
  }
  return worst;
}

}  // namespace symfuse::test
