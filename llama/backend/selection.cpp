#include "backend/selection.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include <fmt/core.h>

#include <symfuse/weight.h>

#include "backend/gpu/devices.h"

namespace symfuse::llama {
namespace {

// Models also view, cast and index some tensors that they offer for a product, and those need their bytes too. These
// lists name the ones that are mostly just multiplied, and so are packed as they load.
// clang-format off
constexpr std::string_view kDenseNames[] = {
    "token_embd", "output", "shared_head_head", "eh_proj",
    "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_qkv_gate", "attn_o", "attn_output", "attn_output_b",
    "attn_q_a", "attn_q_b", "attn_kv", "attn_kv_a_mqa", "attn_kv_b",
    "cross_attn_q", "cross_attn_k", "cross_attn_v", "cross_attn_o",
    "ffn_gate", "ffn_up", "ffn_down", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp",
    "ffn_latent_up", "ffn_latent_down", "ffn_routed_up", "ffn_routed_down",
    "ssm_in", "ssm_out", "in_proj", "out_proj",
    "time_mix_key", "time_mix_value", "time_mix_receptance", "time_mix_gate", "time_mix_output",
    "channel_mix_key", "channel_mix_value", "channel_mix_receptance"};
constexpr std::string_view kExpertNames[] = {
    "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "ffn_gate_chexps", "ffn_up_chexps", "ffn_down_chexps",
    "attn_v_exps"};
// clang-format on

/// "attn_q" of "blk.7.attn_q.weight". Biases, scales and adapters have none.
std::string_view stem_of(std::string_view name) {
  constexpr std::string_view kSuffix = ".weight";
  if (!name.ends_with(kSuffix)) return {};
  name.remove_suffix(kSuffix.size());
  return name.substr(name.rfind('.') + 1);
}

/// SYMFUSE_LLAMA_SKIP lists stems, between any characters that names do not have.
bool is_skipped(std::string_view stem) {
  const char* const setting = std::getenv("SYMFUSE_LLAMA_SKIP");
  for (std::string_view rest = setting != nullptr ? setting : ""; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_"));
    if (!word.empty() && word == stem) return true;
    rest.remove_prefix(std::min(rest.size(), word.size() + 1));
  }
  return false;
}

std::optional<Role> role_by_name(const ggml_tensor& tensor) {
  const std::string_view stem = stem_of(tensor.name);
  if (tensor.ne[3] != 1 || tensor.view_src != nullptr || ggml_is_empty(&tensor)) return std::nullopt;
  if (stem == "ffn_gate_up_exps" && tensor.ne[1] % 2 == 0) return Role::kGateAndUp;
  if (std::ranges::count(kExpertNames, stem) > 0) return Role::kExperts;
  if (std::ranges::count(kDenseNames, stem) > 0 && tensor.ne[2] == 1) return Role::kDense;
  return std::nullopt;
}

bool is_product(ggml_op use) { return use == GGML_OP_MUL_MAT || use == GGML_OP_MUL_MAT_ID; }

bool is_packed_for(const ggml_tensor& weight, ggml_op use) {
  const std::optional<Role> role = role_by_name(weight);
  return role && use == (role == Role::kDense ? GGML_OP_MUL_MAT : GGML_OP_MUL_MAT_ID);
}

/// The layers' device also multiplies matrices that the lists do not name, by packed copies of them.
std::string reason_to_leave(const ggml_tensor& weight, ggml_op use, Face face) {
  if (!is_product(use)) return "are not multiplied, as embeddings and norms";
  if (face == Face::kWeights && !is_packed_for(weight, use)) return "are routers and other special matrices";
  if (face == Face::kWeights && use == GGML_OP_MUL_MAT_ID && !takes_experts()) return "are for the cache of experts";
  if (!format_of(weight.type)) return fmt::format("are {}, which symfuse lacks", ggml_type_name(weight.type));
  return is_skipped(stem_of(weight.name)) ? "are in SYMFUSE_LLAMA_SKIP" : "";
}

}  // namespace

std::optional<std::string_view> format_of(ggml_type type) {
  for (const FormatInfo& format : weight_formats()) {
    if (::strcasecmp(std::string(format.name).c_str(), ggml_type_name(type)) == 0 &&
        format.block_inputs == ggml_blck_size(type) && std::cmp_equal(format.block_bytes, ggml_type_size(type)))
      return format.name;
  }
  return std::nullopt;
}

std::optional<Role> Offers::role_of(const ggml_tensor& tensor) {
  const std::lock_guard lock(mutex_);
  const auto is_taken_for = [&](ggml_op use) {
    const auto found = verdicts_.find({tensor.name, use});
    return found != verdicts_.end() && found->second.reason.empty() && is_packed_for(tensor, use);
  };
  if (!is_taken_for(GGML_OP_MUL_MAT) && !is_taken_for(GGML_OP_MUL_MAT_ID)) return std::nullopt;
  return role_by_name(tensor);
}

bool Offers::are_open() {
  const std::lock_guard lock(mutex_);
  return !verdicts_.empty();
}

bool Offers::consider(const ggml_tensor& weight, ggml_op use, Face face) {
  const Verdict verdict{ggml_nbytes(&weight), reason_to_leave(weight, use, face)};
  const std::lock_guard lock(mutex_);
  if (weight.name[0] != '\0') verdicts_.insert_or_assign({weight.name, use}, verdict);
  has_layers_ |= face == Face::kLayers;
  return verdict.reason.empty() || (face == Face::kLayers && !is_product(use));
}

std::optional<Offers::Summary> Offers::summarize() {
  const std::lock_guard lock(mutex_);
  if (verdicts_.empty()) return std::nullopt;
  Summary summary;
  summary.has_layers = std::exchange(has_layers_, false);
  std::map<std::string, std::size_t> by_reason;
  for (const auto& [key, verdict] : std::exchange(verdicts_, {})) {
    (verdict.reason.empty() ? summary.taken_bytes : by_reason[verdict.reason]) += verdict.bytes;
    if (!verdict.reason.empty() && is_product(key.second)) summary.multiplied_by_ggml += verdict.bytes;
  }
  std::size_t left = 0;
  std::string reasons;
  for (const auto& [reason, bytes] : by_reason) {
    left += bytes;
    reasons += fmt::format("{} {} {}", reasons.empty() ? ":" : ";", in_mebibytes(bytes), reason);
  }
  summary.left = fmt::format("{} stay with ggml{}", in_mebibytes(left), reasons);
  return summary;
}

Offers& offers() {
  static auto* const only = new Offers;  // ggml may use it while the process ends.
  return *only;
}

std::string in_mebibytes(std::size_t bytes) { return fmt::format("{:.1f} MiB", static_cast<double>(bytes) / 0x1p20); }

}  // namespace symfuse::llama
