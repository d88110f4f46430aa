// llama_logits [FLAG...] MODEL...
//
// A program on llama.cpp's public interface that knows nothing of symfuse. It evaluates the int32 tokens in tokens.bin
// with each model in turn, and writes the logits of every token to logits.MODEL.CONTEXT.bin, both counted from 0.
//
//   --prompt N      the first N tokens are one batch, and the others come one at a time
//   --threads N
//   --ubatch N      llama.cpp cuts a batch into parts of this many tokens
//   --cache TYPE    of the keys and the values, by default f16. With f32, flash attention is off
//   --no-flash      it is off with any type
//   --cpu-cache     as -nkvo
//   --layers N      as -ngl
//   --no-devices    as -dev none
//   --cpu-moe
//   --on-cpu REGEX  as -ot REGEX=CPU
//   --rpc ENDPOINT  adds the devices of an RPC server
//   --no-op-offload
//   --moe-cache-mib N
//   --verbose       prints llama.cpp's log
//   --drafts N      each single token is followed by N wrong ones, which are then taken back
//   --contexts N    that many contexts work at once, each in a thread of its own
//   --lora FILE
//   --save FILE     writes the model to a file
//   --read-weights  an eval callback reads the matrix of each product, in uneven parts, into a file of its name
//   --pause-at X    prints "paused" and waits for a line, once that fraction of the model has loaded
//   --no-mmap
//   --mlock         without mmap
//   --every-node    an eval callback asks for every node, so that the back ends get them one at a time
//   --pause         after the prompt, prints "paused" and waits for a line. Ctrl-C does not end it, as in llama-cli
//   --forever       prints "running" after the first pass, and goes on until a call fails

#include <llama-cpp.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <future>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

struct Options {
  std::vector<std::string> models;
  std::string lora;
  std::string save;
  std::string on_cpu;
  std::vector<std::string> servers;
  std::size_t expert_cache = 0;
  std::size_t prompt = 1;
  int threads = 1;
  int contexts = 1;
  int ubatch = 512;
  int layers = -1;
  int drafts = 0;
  ggml_type cache = GGML_TYPE_F16;
  bool flash = true;
  bool cpu_cache = false;
  bool devices = true;
  bool offloads = true;
  bool is_verbose = false;
  llama_load_mode load_mode = LLAMA_LOAD_MODE_MMAP;
  bool every_node = false;
  bool reads_weights = false;
  bool pause = false;
  float pause_at = 2;
  bool forever = false;
};

void require(bool holds, const std::string& complaint) {
  if (!holds) throw std::runtime_error(complaint);
}

ggml_type type_named(const std::string& name) {
  for (int type = 0; type < GGML_TYPE_COUNT; ++type) {
    const char* const each = ggml_type_name(static_cast<ggml_type>(type));
    if (each != nullptr && name == each) return static_cast<ggml_type>(type);
  }
  throw std::runtime_error("unknown type " + name);
}

Options parse(const std::vector<std::string>& words) {
  Options options;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (word == "--prompt") {
      options.prompt = std::stoul(words.at(++i));
    } else if (word == "--threads") {
      options.threads = std::stoi(words.at(++i));
    } else if (word == "--contexts") {
      options.contexts = std::stoi(words.at(++i));
    } else if (word == "--ubatch") {
      options.ubatch = std::stoi(words.at(++i));
    } else if (word == "--drafts") {
      options.drafts = std::stoi(words.at(++i));
    } else if (word == "--layers") {
      options.layers = std::stoi(words.at(++i));
    } else if (word == "--cache") {
      options.cache = type_named(words.at(++i));
    } else if (word == "--no-flash") {
      options.flash = false;
    } else if (word == "--cpu-cache") {
      options.cpu_cache = true;
    } else if (word == "--no-devices") {
      options.devices = false;
    } else if (word == "--cpu-moe") {
      options.on_cpu = "_exps";
    } else if (word == "--on-cpu") {
      options.on_cpu = words.at(++i);
    } else if (word == "--rpc") {
      options.servers.push_back(words.at(++i));
    } else if (word == "--no-op-offload") {
      options.offloads = false;
    } else if (word == "--moe-cache-mib") {
      options.expert_cache = std::stoul(words.at(++i)) << 20;
    } else if (word == "--verbose") {
      options.is_verbose = true;
    } else if (word == "--lora") {
      options.lora = words.at(++i);
    } else if (word == "--save") {
      options.save = words.at(++i);
    } else if (word == "--no-mmap") {
      options.load_mode = LLAMA_LOAD_MODE_NONE;
    } else if (word == "--mlock") {
      options.load_mode = LLAMA_LOAD_MODE_MLOCK;
    } else if (word == "--every-node") {
      options.every_node = true;
    } else if (word == "--read-weights") {
      options.reads_weights = true;
    } else if (word == "--pause-at") {
      options.pause_at = std::stof(words.at(++i));
    } else if (word == "--pause") {
      options.pause = true;
    } else if (word == "--forever") {
      options.forever = true;
    } else {
      require(!word.starts_with("--"), "unknown flag " + word);
      options.models.push_back(word);
    }
  }
  return options;
}

std::vector<llama_token> read_tokens() {
  std::ifstream file("tokens.bin", std::ios::binary);
  std::vector<llama_token> tokens;
  for (llama_token token = 0; file.read(reinterpret_cast<char*>(&token), sizeof token);) tokens.push_back(token);
  return tokens;
}

void say(const char* word) { std::cout << word << '\n' << std::flush; }

void wait_for_a_line() {
  say("paused");
  std::cin.ignore(1000, '\n');
}

bool read_weights(ggml_tensor* node, bool asks, void* /*data*/) {
  const ggml_tensor* const matrix = node->src[0];
  if (asks) return (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) && matrix->op == GGML_OP_NONE;
  if (std::filesystem::exists(matrix->name)) return true;
  std::string bytes(ggml_nbytes(matrix), 0);
  for (std::size_t first = 0, size = 1; first < bytes.size(); first += size, size = 3 * size + 2)
    ggml_backend_tensor_get(matrix, &bytes[first], first, std::min(size, bytes.size() - first));
  std::ofstream(matrix->name, std::ios::binary) << bytes;
  return true;
}

llama_context_ptr make_context(llama_model* model, llama_adapter_lora* lora, const Options& options) {
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = 1024;
  settings.n_ubatch = options.ubatch;
  settings.n_threads = settings.n_threads_batch = options.threads;
  settings.type_k = settings.type_v = options.cache;
  settings.n_rs_seq = options.drafts;
  settings.op_offload = options.offloads;
  settings.moe_cache_size = options.expert_cache;
  settings.offload_kqv = !options.cpu_cache;
  if (!options.flash || options.cache == GGML_TYPE_F32) settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  if (options.every_node) settings.cb_eval = [](ggml_tensor* /*node*/, bool /*asks*/, void* /*data*/) { return true; };
  if (options.reads_weights) settings.cb_eval = read_weights;
  llama_context_ptr context(llama_init_from_model(model, settings));
  require(context != nullptr, "cannot make a context");
  float scale = 1;
  require(lora == nullptr || llama_set_adapters_lora(context.get(), &lora, 1, &scale) == 0, "cannot apply the adapter");
  return context;
}

void decode(llama_context* context, std::span<const llama_token> tokens, llama_pos position, std::ostream& out,
            int drafts = 0) {
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
  std::vector<llama_token> all(tokens.begin(), tokens.end());
  all.resize(all.size() + drafts, 5);
  for (const llama_token token : all) {
    const int index = llama_batch_ext_add_token(batch.get(), 0, token);
    llama_batch_ext_set_pos(batch.get(), index, &position);
    llama_batch_ext_set_output_logits(batch.get(), index, true);
    ++position;
  }
  require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0, "decoding failed");
  const int width = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  for (int index = 0; index < std::ssize(tokens); ++index)
    out.write(reinterpret_cast<const char*>(llama_get_logits_ith(context, index)), width * sizeof(float));
  require(drafts == 0 || llama_memory_seq_rm(llama_get_memory(context), 0, position - drafts, -1), "cannot go back");
}

void evaluate(llama_context* context, std::span<const llama_token> tokens, const Options& options,
              const std::string& path) {
  std::ofstream out(path, std::ios::binary);
  llama_memory_clear(llama_get_memory(context), true);
  decode(context, tokens.first(options.prompt), 0, out);
  if (options.pause) wait_for_a_line();
  for (std::size_t i = options.prompt; i < tokens.size(); ++i)
    decode(context, tokens.subspan(i, 1), i, out, options.drafts);
}

void run_model(std::size_t index, std::span<const llama_token> tokens, const Options& options) {
  llama_model_params settings = llama_model_default_params();
  settings.load_mode = options.load_mode;
  settings.n_gpu_layers = options.layers;
  ggml_backend_dev_t no_device = nullptr;
  if (!options.devices) settings.devices = &no_device;
  const llama_model_tensor_buft_override on_cpu[] = {{options.on_cpu.c_str(), ggml_backend_cpu_buffer_type()}, {}};
  if (!options.on_cpu.empty()) settings.tensor_buft_overrides = on_cpu;
  float pause_at = options.pause_at;
  settings.progress_callback_user_data = &pause_at;
  settings.progress_callback = [](float done, void* limit) {
    if (done < *static_cast<float*>(limit)) return true;
    *static_cast<float*>(limit) = 2;
    wait_for_a_line();
    return true;
  };
  const llama_model_ptr model(llama_model_load_from_file(options.models[index].c_str(), settings));
  require(model != nullptr, "cannot load the model");
  if (!options.save.empty()) llama_model_save_to_file(model.get(), options.save.c_str());
  // The model frees it.
  llama_adapter_lora* const lora =
      options.lora.empty() ? nullptr : llama_adapter_lora_init(model.get(), options.lora.c_str());
  require(options.lora.empty() || lora != nullptr, "cannot load the adapter");

  std::vector<llama_context_ptr> contexts(options.contexts);
  for (llama_context_ptr& context : contexts) context = make_context(model.get(), lora, options);
  const auto work = [&](int number) {
    const std::string path = "logits." + std::to_string(index) + "." + std::to_string(number) + ".bin";
    evaluate(contexts[number].get(), tokens, options, path);
    if (!options.forever) return;
    say("running");
    while (true) evaluate(contexts[number].get(), tokens, options, "/dev/null");
  };
  std::vector<std::future<void>> others;
  for (int number = 1; number < options.contexts; ++number)
    others.push_back(std::async(std::launch::async, work, number));
  work(0);
  for (std::future<void>& other : others) other.get();
}

void add_server(const std::string& endpoint) {
  auto* const add = reinterpret_cast<ggml_backend_reg_t (*)(const char*)>(
      ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("RPC"), "ggml_backend_rpc_add_server"));
  ggml_backend_register(add(endpoint.c_str()));
}

void print_errors(ggml_log_level level, const char* text, void* /*data*/) {
  if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

}  // namespace

int main(int argc, char** argv) try {
  const Options options = parse({argv + 1, argv + argc});
  const std::vector<llama_token> tokens = read_tokens();
  require(options.prompt <= tokens.size(), "tokens.bin is shorter than the prompt");
  if (options.pause) std::signal(SIGINT, [](int /*signal*/) {});  // Children would inherit SIG_IGN.
  if (!options.is_verbose) llama_log_set(print_errors, nullptr);
  ggml_backend_load_all();
  for (const std::string& endpoint : options.servers) add_server(endpoint);
  llama_backend_init();
  for (std::size_t index = 0; index < options.models.size(); ++index) run_model(index, tokens, options);
  llama_backend_free();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "llama_logits: %s\n", error.what());
  return 1;
}
