#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <symfuse/dtype.h>
#include <symfuse/kv_cache.h>
#include <symfuse/limits.h>
#include <symfuse/placement.h>

namespace symfuse::cli {

using std::int64_t;

/// For a job whose PEs several commands start.
struct MeetingFlags {
  std::optional<std::string> rendezvous;
  std::optional<int> local_pes;
  int first_pe = 0;
};

/// The flags that all workloads take.
struct JobFlags : MeetingFlags {
  std::optional<int> pes;
  std::optional<int> threads;
  std::string device = "cpu";
  std::optional<int> first_device;
  std::vector<int> devices;
  std::optional<std::filesystem::path> data;
  std::optional<std::filesystem::path> out;
  int repeat = 5;
  std::uint64_t seed = 1;
  bool no_verify = false;
  bool json = false;
};

struct MoeFlags {
  JobFlags job;
  int64_t tokens = 64;
  int64_t hidden = 7168;
  int64_t intermediate = 2048;
  int64_t experts_per_pe = 2;
  int64_t top_k = 8;
  int data_type = 2;
  std::string weights;  ///< "int8" or one of `weight_formats()`. If empty, `data_type` says what they are.
  bool quantize_activations = false;
  bool trans_b = false;
  bool weight_nz = true;
  int64_t max_rows = 0;
  bool sliced = false;
  std::optional<int> group_size;

  /// By `data_type`.
  static constexpr const char* kTypeNames[] = {"fp16", "bf16", "int8-fp16", "int8-bf16", "fp32"};
  static constexpr int kBFloat16 = 1;

  bool type_is_int8() const { return data_type == 2 || data_type == 3; }
  bool int8() const { return type_is_int8() || weights == "int8"; }
  bool has_format() const { return !weights.empty() && weights != "int8"; }
  DType dtype() const {
    return data_type == 4 ? DType::kFloat32 : data_type % 2 == 0 ? DType::kFloat16 : DType::kBFloat16;
  }
  /// Of weights without a format.
  DType weight_type() const { return int8() ? DType::kInt8 : dtype(); }
  Placement placement() const {
    if (!sliced) return {};
    return group_size ? Placement::sliced(*group_size) : Placement::sliced();
  }
};

struct MatmulShape {
  int64_t m = 1792;
  int64_t k = 768;
  int64_t n = 1280;
};

struct MatmulFlags {
  enum class Operator { kReduceScatter, kAllReduce, kAllGather };
  static constexpr const char* kNames[] = {"matmul-reduce-scatter", "matmul-all-reduce", "all-gather-matmul"};

  JobFlags job;
  Operator op = Operator::kReduceScatter;
  MatmulShape shape;
  std::optional<std::filesystem::path> shapes;
  DType type = DType::kFloat16;
  bool trans_a = false;
  bool trans_b = false;

  DType out_type() const { return type == DType::kInt8 ? DType::kFloat16 : type; }
};

struct AllGatherFlags {
  JobFlags job;
  DType type = DType::kInt32;
  int64_t count = int64_t{1} << 24;
  std::string mode = "put";
};

struct TopkFlags {
  JobFlags job;
  int64_t rows = 4800;
  int64_t cols = 1024;
  std::optional<int64_t> stride;
  int64_t k = 1000;
  DType type = DType::kFloat32;
};

struct AttentionFlags {
  JobFlags job;
  int64_t queries = 512;
  int64_t context = 8192;
  int64_t heads = 32;
  int64_t kv_heads = 4;
  int64_t key_size = 128;
  std::optional<int64_t> value_size;
  KvType key_type = KvType::kF16;
  std::optional<KvType> value_type;
  bool latent = false;
  std::optional<int64_t> window;

  KvCacheConfig cache() const { return {context, kv_heads, key_size, value_size, key_type, value_type, latent}; }
};

struct RunFlags : MeetingFlags {
  int pes = 2;
  std::vector<std::string> command;
};

struct LlamaFlags : MeetingFlags {
  std::optional<int> pes;
  std::optional<std::filesystem::path> backend;
  std::optional<std::filesystem::path> ggml;
  std::vector<std::string> command;
};

struct InfoFlags {
  int pes = 1;
  bool json = false;
};

/// The command line asked for help or the version, or was wrong, and has been answered.
struct Answered {
  int status;
};

using Command = std::variant<Answered, MoeFlags, MatmulFlags, AllGatherFlags, TopkFlags, AttentionFlags, RunFlags,
                             LlamaFlags, InfoFlags>;

Command parse_command_line(std::vector<std::string> words);

int execute(const MoeFlags& flags);
int execute(const MatmulFlags& flags);
int execute(const AllGatherFlags& flags);
int execute(const TopkFlags& flags);
int execute(const AttentionFlags& flags);
int execute(const RunFlags& flags);
int execute(const LlamaFlags& flags);
int execute(const InfoFlags& flags);
inline int execute(const Answered& answered) { return answered.status; }

}  // namespace symfuse::cli
