#include "options.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <iostream>
#include <limits>
#include <list>

#include <CLI/CLI.hpp>

#include <symfuse/info.h>
#include <symfuse/init.h>
#include <symfuse/weight.h>

#include "compat/spellings.h"
#include "usage_error.h"

namespace symfuse::cli {
namespace {

constexpr const char* kExamples = R"(Examples:
  symfuse llama llama-server -m model.gguf    start a llama.cpp program on symfuse
  symfuse moe                                 run, time and check the reference MoE layer on 2 PEs
  symfuse moe --pes 4 -M 256 --data-type bf16
  symfuse matmul-reduce-scatter --shapes shapes.csv --json
  symfuse run -n 4 ./my_program --its-flags   start a program as 4 PEs
  symfuse info --pes 2                        show where 2 PEs would run

Exit status: 0; 1 if a check or a PE failed; 2 for bad flags or files.)";

constexpr const char* kMoeExamples = R"(Examples:
  symfuse moe -M 256 -K 2048 --intermediate 768 --experts-per-pe 64 --data-type bf16
  symfuse moe --data-type bf16 --weights q4_k --quantize-activations --sliced
  symfuse moe --data inputs --out outputs --json)";

constexpr const char* kAttentionExamples = R"(Examples:
  symfuse attention --queries 1 --context 131072 --key-type q8_0
  symfuse attention --heads 128 --kv-heads 1 --key-size 576 --value-size 512 --latent)";

constexpr const char* kLlamaExamples = R"(Examples:
  symfuse llama llama-server -m model.gguf
  symfuse llama --pes 2 llama-bench -m model.gguf

On two hosts, a and b, with the same SYMFUSE_TOKEN. Workers take no program:
  symfuse llama --pes 2 --rendezvous tcp://a:8766 --local-pes 1 llama-server -m model.gguf
  symfuse llama --pes 2 --rendezvous tcp://a:8766 --first-pe 1)";

constexpr int64_t kLargest = int64_t{1} << 40;

/// A decimal number from `least` to `most`. CLI11 alone would read 064 as octal.
CLI::Validator whole(int64_t least, int64_t most = kLargest) {
  const auto check = [=](std::string& text) -> std::string {
    int64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || *end != '\0' || value < least || value > most) {
      return fmt::format("\"{}\" is not a whole number from {} to {}", text, least, most);
    }
    text = std::to_string(value);
    return {};
  };
  return {check, ""};
}

/// Takes one of `names` or its index, and leaves the index.
CLI::Validator numbered(const std::vector<std::string>& names) {
  std::string list;
  for (std::size_t i = 0; i < names.size(); ++i) list += fmt::format("{}{} or {}", i == 0 ? "" : "; ", i, names[i]);
  const auto check = [=](std::string& text) -> std::string {
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (CLI::detail::to_lower(text) != names[i] && text != std::to_string(i)) continue;
      text = std::to_string(i);
      return {};
    }
    return fmt::format("\"{}\" is none of: {}", text, list);
  };
  return {check, ""};
}

template <class T>
CLI::Option* add_number(CLI::App& app, const std::string& name, T& value, const std::string& help,
                        CLI::Validator range) {
  return app.add_option(name, value, help)->transform(std::move(range))->type_name("N");
}

void add_switch(CLI::App& app, const std::string& name, bool& value, const std::string& help) {
  app.add_option(name, value, help)->transform(whole(0, 1))->type_name("0|1");
}

CLI::Option* add_path(CLI::App& app, const std::string& name, std::optional<std::filesystem::path>& path,
                      const std::string& help) {
  return app
      .add_option_function<std::string>(
          name, [&path](const std::string& text) { path = text; }, help)
      ->type_name("DIR");
}

void add_type(CLI::App& app, DType& type, const std::vector<DType>& choices) {
  std::string list;
  for (const DType choice : choices) list += fmt::format("{}{}", list.empty() ? "" : ", ", name_of(choice));
  const auto set = [&type, choices, list](const std::string& text) {
    const std::string name = text == "int" ? "int32" : CLI::detail::to_lower(text);
    const auto found =
        std::find_if(choices.begin(), choices.end(), [&](DType choice) { return name_of(choice) == name; });
    if (found == choices.end()) throw CLI::ValidationError("--type", fmt::format("\"{}\" is none of: {}", text, list));
    type = *found;
  };
  app.add_option_function<std::string>("--type", set, fmt::format("One of {} ({})", list, name_of(type)))
      ->type_name("TYPE");
}

constexpr int64_t kAnyInt = std::numeric_limits<int>::max() / 2;

void add_meeting_flags(CLI::App& app, MeetingFlags& flags) {
  app.add_option("--rendezvous", flags.rendezvous, "Where the PEs meet (a free loopback port)")
      ->type_name("tcp://HOST:PORT");
  add_number(app, "--local-pes", flags.local_pes, "Start only this many PEs; other commands start the rest",
             whole(1, kAnyInt));
  add_number(app, "--first-pe", flags.first_pe, "The first PE that this command starts (0)", whole(0, kMaxPes - 1));
}

/// `devices` names that option, which some workloads also take as a bare word.
void add_job_flags(CLI::App& app, JobFlags& flags, const std::string& devices = "--devices") {
  add_number(app, "--pes", flags.pes, "PEs in the job (2)", whole(1, kMaxPes));
  add_number(app, "--threads", flags.threads, "Threads per PE (the usable cores, shared out)", whole(1, kMaxThreads));
  add_path(app, "--data", flags.data, "Read the inputs there, and compare with its golden files");
  add_path(app, "--out", flags.out, "Write the outputs there");
  add_number(app, "--repeat", flags.repeat, "Timed calls, after a warm-up (5)", whole(1, 10000000));
  add_number(app, "--seed", flags.seed, "Of the random inputs (1)", whole(0, std::numeric_limits<int64_t>::max()));
  app.add_flag("--no-verify", flags.no_verify, "Do not check the result");
  app.add_flag("--json", flags.json, "Print one JSON object for each case");
  app.add_option("--device", flags.device, "Where to compute (cpu)")->check(CLI::IsMember({"cpu", "cuda"}));
  add_number(app, "--first-device", flags.first_device, "The first local PE's GPU, or share of the cores",
             whole(0, kAnyInt));
  add_number(app, devices, flags.devices, "One such number per local PE, as in 0,1", whole(0, kAnyInt))
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  add_meeting_flags(app, flags);
}

void add_weights(CLI::App& moe, MoeFlags& flags, const CLI::Option* data_type) {
  std::vector<std::string> names = {"int8"};
  std::string list = names[0];
  for (const FormatInfo& format : weight_formats()) list += ", " + names.emplace_back(format.name);
  const auto set = [&flags, data_type, names, list](const std::string& text) {
    flags.weights = CLI::detail::to_lower(text);
    if (std::find(names.begin(), names.end(), flags.weights) == names.end())
      throw CLI::ValidationError("--weights", fmt::format("\"{}\" is none of: {}", text, list));
    if (flags.has_format() && data_type->empty()) flags.data_type = MoeFlags::kBFloat16;
  };
  moe.add_option_function<std::string>("--weights", set, "Their format, with bf16 tokens by default: " + list)
      ->type_name("NAME");
  moe.add_flag("--quantize-activations", flags.quantize_activations,
               "To int8 in blocks of 32, if the format has integer codes");
}

CLI::App* add_moe(CLI::App& app, MoeFlags& flags) {
  CLI::App& moe = *app.add_subcommand("moe", "Run the MoE layer, with whole or sliced experts")->footer(kMoeExamples);
  add_number(moe, "-M,--tokens", flags.tokens, "Tokens on each PE (64)", whole(0));
  add_number(moe, "-K,--hidden", flags.hidden, "The width of a token (7168)", whole(1));
  const auto set_columns = [&flags](int64_t columns) {
    if (columns % 2 != 0)
      throw CLI::ValidationError("-N", fmt::format("{} is odd, but gate and up take half each", columns));
    flags.intermediate = columns / 2;
  };
  CLI::Option* columns = moe.add_option_function<int64_t>("-N", set_columns, "Columns of the first matrix (4096)");
  columns->transform(whole(2))->type_name("N");
  add_number(moe, "--intermediate", flags.intermediate, "Half of -N", whole(1))->excludes(columns);
  add_number(moe, "--experts-per-pe", flags.experts_per_pe, "Experts on each PE (2)", whole(1));
  add_number(moe, "--top-k", flags.top_k, "Experts that each token names (8)", whole(1));
  CLI::Option* data_type = moe.add_option(
      "--data-type", flags.data_type, "0 or fp16; 1 or bf16; 2 or int8-fp16 (the default); 3 or int8-bf16; 4 or fp32");
  data_type->transform(numbered({std::begin(MoeFlags::kTypeNames), std::end(MoeFlags::kTypeNames)}))->type_name("TYPE");
  add_weights(moe, flags, data_type);
  add_switch(moe, "--trans-b", flags.trans_b, "Weight files hold each matrix transposed (0)");
  add_switch(moe, "--weight-nz", flags.weight_nz, "Weight files hold padded column panels (1)");
  add_number(moe, "--max-rows", flags.max_rows,
             "A PE, or a group that slices, serves only this many slots (0, no limit)", whole(0));
  moe.add_flag("--sliced", flags.sliced, "Give each PE a slice of every expert, in place of whole experts");
  add_number(moe, "--group-size", flags.group_size, "With --sliced, slice within groups of this many PEs (all)",
             whole(1, kMaxPes));
  add_job_flags(moe, flags.job);
  return &moe;
}

CLI::App* add_matmul(CLI::App& app, MatmulFlags& flags, MatmulFlags::Operator op, const std::string& help) {
  flags.op = op;
  const std::string name = MatmulFlags::kNames[static_cast<int>(op)];
  CLI::App& matmul = *app.add_subcommand(name, help);
  matmul.footer(
      fmt::format("Examples:\n  symfuse {0} -M 5416 -K 6144 -N 1408\n  symfuse {0} 0,1 --shapes shapes.csv", name));
  CLI::Option* shapes =
      add_path(matmul, "--shapes", flags.shapes, "A CSV file with columns M, K and N, run row by row");
  shapes->type_name("FILE");
  add_number(matmul, "-M", flags.shape.m, "Rows of each PE's A (1792)", whole(0))->excludes(shapes);
  add_number(matmul, "-K", flags.shape.k, "Columns of A, and rows of B (768)", whole(0))->excludes(shapes);
  add_number(matmul, "-N", flags.shape.n, "Columns of each PE's B (1280)", whole(0))->excludes(shapes);
  add_type(matmul, flags.type, {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kInt8});
  add_switch(matmul, "--trans-a", flags.trans_a, "A is stored transposed (0)");
  add_switch(matmul, "--trans-b", flags.trans_b, "B is stored transposed (0)");
  add_job_flags(matmul, flags.job, "devices,--devices");
  return &matmul;
}

CLI::App* add_allgather(CLI::App& app, AllGatherFlags& flags) {
  CLI::App& gather = *app.add_subcommand("allgather", "Run an all-gather on the copy engine");
  gather.footer("Example:\n  symfuse allgather --pes 4 --type fp32 --mode get");
  add_type(gather, flags.type, {DType::kInt32, DType::kUInt8, DType::kInt64, DType::kFloat32});
  add_number(gather, "--count", flags.count, "Elements per PE (16777216)", whole(0));
  gather.add_option("--mode", flags.mode, "Copy to the peers, or from them (put)")
      ->check(CLI::IsMember({"put", "get"}));
  add_job_flags(gather, flags.job);
  return &gather;
}

CLI::App* add_topk(CLI::App& app, TopkFlags& flags) {
  CLI::App& topk = *app.add_subcommand("topk", "Run a row-wise top-k, on one PE");
  topk.footer("Example:\n  symfuse topk --rows 64 --cols 131072 -k 50 --type bf16");
  add_number(topk, "--rows", flags.rows, "Rows (4800)", whole(0));
  add_number(topk, "--cols", flags.cols, "Values in a row (1024)", whole(0, std::numeric_limits<std::uint32_t>::max()));
  add_number(topk, "--stride", flags.stride, "From one row to the next (1280 for the reference shape, else --cols)",
             whole(0));
  add_number(topk, "-k", flags.k, "Values to keep (1000)", whole(0));
  add_type(topk, flags.type, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  add_job_flags(topk, flags.job);
  return &topk;
}

CLI::App* add_attention(CLI::App& app, AttentionFlags& flags) {
  CLI::App& attention =
      *app.add_subcommand("attention", "Run causal attention on a KV cache that is sliced over the PEs");
  attention.footer(kAttentionExamples);
  add_number(attention, "--queries", flags.queries, "Tokens, which are the last of the context (512)",
             whole(1, kMaxPositions));
  add_number(attention, "--context", flags.context, "Positions in the cache (8192)", whole(1, kMaxPositions));
  add_number(attention, "--heads", flags.heads, "Heads of the queries (32)", whole(1, kMaxKvHeads));
  add_number(attention, "--kv-heads", flags.kv_heads, "Heads of the keys and values (4)", whole(1, kMaxKvHeads));
  add_number(attention, "--key-size", flags.key_size, "Of one head (128)", whole(1, kMaxHeadSize));
  add_number(attention, "--value-size", flags.value_size, "Of one head (as the keys)", whole(1, kMaxHeadSize));
  const auto add_cache_type = [&](const std::string& name, auto& type, const std::string& help) {
    const auto set = [&type](const std::string& text) { type = kv_type_named(CLI::detail::to_lower(text)); };
    attention.add_option_function<std::string>(name, set, help)->type_name("TYPE");
  };
  add_cache_type("--key-type", flags.key_type, "f32, f16, bf16, q8_0 or q4_0 (f16)");
  add_cache_type("--value-type", flags.value_type, "Likewise (as the keys)");
  attention.add_flag("--latent", flags.latent, "A value is the start of its key");
  add_number(attention, "--window", flags.window, "The most positions that a token sees", whole(1));
  add_job_flags(attention, flags.job);
  return &attention;
}

CLI::App* add_run(CLI::App& app, RunFlags& flags) {
  CLI::App& run = *app.add_subcommand("run", "Start a program as several PEs: run -n N PROGRAM [ARGUMENT...]");
  run.footer("The first PE to fail ends the job, and its exit status is this command's.");
  add_number(run, "-n,--pes", flags.pes, "PEs in the job (2); also spelled -np", whole(1, kMaxPes));
  add_meeting_flags(run, flags);
  return &run;
}

CLI::App* add_llama(CLI::App& app, LlamaFlags& flags) {
  CLI::App& llama = *app.add_subcommand("llama", "Start a llama.cpp program on symfuse: llama PROGRAM [ARGUMENT...]");
  llama.footer(kLlamaExamples);
  add_number(llama, "-n,--pes", flags.pes, "PEs to slice the weights over (one for each NUMA node)", whole(1, kMaxPes));
  add_path(llama, "--backend", flags.backend, "A libggml-symfuse.so other than the installed one")->type_name("FILE");
  add_path(llama, "--ggml", flags.ggml, "For workers: a copy of the libggml-cpu.so that PE 0 uses")->type_name("FILE");
  add_meeting_flags(llama, flags);
  return &llama;
}

CLI::App* add_info(CLI::App& app, InfoFlags& flags) {
  CLI::App& info = *app.add_subcommand("info", "Show the topology, the instruction set and the settings")->footer("");
  add_number(info, "-n,--pes", flags.pes, "Show where this many PEs would run (1)", whole(1, kMaxPes));
  info.add_flag("--json", flags.json, "Print one JSON object");
  return &info;
}

/// Takes the program and its arguments off the end of the words, untouched: they may look like flags of ours.
std::vector<std::string> split_off_program(std::vector<std::string>& words) {
  auto word = words.begin() + 1;
  while (word != words.end() && word->starts_with('-') && *word != "--") {
    constexpr std::array kWithValue = {"-n",          "-np",    "--pes",      "-pes", "--rendezvous", "-ipport",
                                       "--local-pes", "-gnpus", "--first-pe", "-fpe", "--backend",    "--ggml"};
    const bool takes_value = std::find(kWithValue.begin(), kWithValue.end(), *word) != kWithValue.end();
    word += takes_value && word + 1 != words.end() ? 2 : 1;
  }
  std::vector<std::string> program(word != words.end() && *word == "--" ? word + 1 : word, words.end());
  words.erase(word, words.end());
  return program;
}

}  // namespace

Command parse_command_line(std::vector<std::string> words) {
  CLI::App app("symfuse: fused compute and communication on symmetric memory", "symfuse");
  app.footer(kExamples)->require_subcommand(0, 1)->set_version_flag("--version", fmt::format("symfuse {}", version()));
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.get_formatter()->column_width(32);
  std::list<std::pair<Command, const CLI::App*>> commands;
  const auto offer = [&]<class Flags, class... Rest>(CLI::App* (*add)(CLI::App&, Flags&, Rest...),
                                                     auto... rest) -> Flags& {
    auto& [command, subcommand] = commands.emplace_back(Flags{}, nullptr);
    subcommand = add(app, std::get<Flags>(command), rest...);
    return std::get<Flags>(command);
  };
  using Operator = MatmulFlags::Operator;
  offer(add_moe);
  offer(add_matmul, Operator::kReduceScatter, "Run a matmul fused with a reduce-scatter of its rows");
  offer(add_matmul, Operator::kAllReduce, "Run a matmul fused with an all-reduce");
  offer(add_matmul, Operator::kAllGather, "Run an all-gather fused with a matmul");
  offer(add_allgather);
  offer(add_topk);
  offer(add_attention);
  RunFlags& run = offer(add_run);
  LlamaFlags& llama = offer(add_llama);
  offer(add_info);

  if (!words.empty() && words[0] == "run") run.command = split_off_program(words);
  if (!words.empty() && words[0] == "llama") llama.command = split_off_program(words);
  respell(words);
  std::reverse(words.begin(), words.end());
  try {
    app.parse(words);
  } catch (const CLI::Success& request) {
    return Answered{app.exit(request)};
  } catch (const CLI::ParseError& error) {
    throw UsageError("{} (see --help)", error.what());
  }
  for (const auto& [command, subcommand] : commands) {
    if (subcommand->parsed()) return command;
  }
  std::cerr << app.help();
  return Answered{kBadInput};
}

}  // namespace symfuse::cli
