// Joining a job, and a team's collective calls.

#include "team.h"

#include <dlfcn.h>
#include <sched.h>

#include <cstring>

#include "array.h"

namespace symfuse::python {
namespace {

void gather_through(nb::handle all_gather, std::span<std::byte> all, std::span<const std::byte> mine) {
  const nb::gil_scoped_acquire lock;
  try {
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    const auto joined =
        nb::borrow<nb::bytes>(nb::bytes("").attr("join")(all_gather(nb::bytes(mine.data(), mine.size()))));
    if (joined.size() != all.size()) {
      throw Error(ErrorCode::kInvalidArgument,
                  fmt::format("init: all_gather returned {} bytes in all, expected {}", joined.size(), all.size()));
    }
    std::memcpy(all.data(), joined.data(), all.size());
  } catch (nb::python_error& error) {
    error.restore();
    throw Error(ErrorCode::kAborted, "init: all_gather raised an exception");
  }
}

TeamHandle join(const nb::dict& given) {
  const auto option = [&](auto convert, const char* name) {
    return unless_none(convert, name, given.contains(name) ? nb::object(given[name]) : nb::none());
  };
  InitOptions options;
  options.pe = option(integer<int>, "pe");
  options.pes = option(integer<int>, "pes");
  options.rendezvous = option(text, "rendezvous");
  options.token = option(text, "token");
  options.store_host = option(text, "store_host");
  options.threads = option(integer<int>, "threads");
  options.bind = option(boolean, "bind");
  options.core_share = option(integer<int>, "core_share");
  options.isa = option(text, "isa");
  options.transport = option(text, "transport");
  options.trace = option(text, "trace");
  options.workspace_bytes = option(integer<int64_t>, "workspace_bytes");
  options.timeout = option(seconds, "timeout");
  options.interrupted = interrupted;
  options.interrupted_computing = interrupted_computing;
  if (const nb::handle gather = PyDict_GetItemString(given.ptr(), "all_gather"); gather && !gather.is_none()) {
    options.all_gather = [gather](auto all, auto mine) { gather_through(gather, all, mine); };
  }
  const auto job = owned_by_this_process(new Job{unlocked([&] { return init(options); })});
  return {job, owned_by_this_process(new Loans(job)), job->world};
}

/// Moves `threads` OpenMP threads of the loaded `library` onto the PE's cores, and if the program `lends` them, the
/// job's operators onto those threads. GNU's, Intel's and LLVM's runtimes all have this entry point.
void use_openmp(const TeamHandle& self, nb::handle library, nb::handle threads, nb::handle lends) {
  using Region = void(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  void* const loaded = ::dlopen(text("library", library).c_str(), RTLD_LAZY | RTLD_NOLOAD);
  auto* const parallel = reinterpret_cast<Region*>(loaded != nullptr ? ::dlsym(loaded, "GOMP_parallel") : nullptr);
  if (parallel == nullptr) return;
  const ForkJoin fork_join = [parallel](int count, const std::function<void()>& body) {
    const auto call = [](void* function) { (*static_cast<const std::function<void()>*>(function))(); };
    parallel(call, const_cast<std::function<void()>*>(&body), count, 0);
  };
  unlocked([&, count = integer<int>("threads", threads), is_lent = boolean("lends", lends)] {
    fork_join(count, [&] { bind_thread(self.team); });
    if (is_lent) use_threads(self.team, fork_join);
  });
}

nb::tuple describe(const TeamHandle& self) {
  return nb::make_tuple(self.team.pe(), self.team.size(), self.team.threads(), std::string(self.team.isa()).c_str());
}

int job_pe(const TeamHandle& self, nb::handle pe) { return self.team.job_pe(integer<int>("pe", pe)); }
double timeout(const TeamHandle& self) { return self.team.timeout().count(); }
void set_timeout(const TeamHandle& self, nb::handle limit) { self.team.set_timeout(seconds("timeout", limit)); }

void barrier(const TeamHandle& self) {
  if (!self.loans->empty()) self.loans->quiet(self.team);
  unlocked([&] { self.team.barrier(); });
}

void close(const TeamHandle& self) {
  if (!self.loans->empty()) self.loans->quiet(self.team);
  unlocked([&] { self.team.close(); });
}

void abort(const TeamHandle& self, const nb::bytes& reason) {
  unlocked([&, words = std::string(reason.c_str(), reason.size())] { self.team.abort(words); });
}

void refuse(const TeamHandle& self, const char* call, const nb::bytes& reason) {
  unlocked([&, words = std::string(reason.c_str(), reason.size())] { self.team.refuse(call, words); });
}

nb::object split(const TeamHandle& self, nb::handle color, nb::handle key, nb::handle workspace, nb::handle limit) {
  const int own_color = color.is_none() ? -1 : integer<int>("color", color);
  const int own_key = integer<int>("key", key);
  const TeamOptions options{.workspace_bytes = unless_none(integer<int64_t>, "workspace_bytes", workspace),
                            .timeout = unless_none(seconds, "timeout", limit)};
  const std::optional<Team> part = unlocked([&] { return self.team.split(own_color, own_key, options); });
  return part ? nb::cast(TeamHandle{self.job, self.loans, *part}) : nb::none();
}

/// Python counts rows of the first axis, and the library elements.
std::vector<int64_t> in_elements(std::vector<int64_t> counts, const Array& array) {
  for (int64_t& count : counts) {
    if (const int64_t rows = count; __builtin_mul_overflow(rows, array.count_per_row(), &count)) {
      throw BadArgument("a count of {} rows overflows 64 bits", rows);
    }
  }
  return counts;
}

int64_t equal_part(const Array& x, int pes) {
  if (x.length() % pes == 0) return x.length() / pes;
  throw BadArgument("x has {} rows, which {} PEs cannot share equally; give the counts", x.length(), pes);
}

enum class Collective { kAllReduce, kAllGather, kReduceScatter, kAllToAll, kReduce };

Dims result_shape(Collective call, const Team& team, const Array& x, const std::vector<int64_t>& counts,
                  const std::vector<int64_t>& arriving) {
  const Dims& shape = x.view().shape();
  switch (call) {
    case Collective::kAllGather:
      return with_first(shape, total_rows(x.length(), counts, team.size()));
    case Collective::kReduceScatter:
      return with_first(shape, counts.empty() ? equal_part(x, team.size()) : counts[team.pe()]);
    case Collective::kAllToAll:
      return with_first(shape, total_rows(arriving.empty() ? equal_part(x, team.size()) : 0, arriving, team.size()));
    default:
      return shape;
  }
}

nb::object exchange(const TeamHandle& self, nb::handle name, nb::handle out, nb::handle x, nb::handle op,
                    nb::handle root, nb::handle counts, nb::handle receive_counts) {
  const auto call =
      choice<Collective>("call", name, {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "reduce"});
  const auto reduction = choice<ReduceOp>("op", op, {"sum", "product", "min", "max"});
  const int root_pe = integer<int>("root", root);
  Array input("x", x);
  std::vector<int64_t> parts =
      row_counts(call == Collective::kAllToAll ? "send_counts" : "counts", counts, self.team.size());
  std::vector<int64_t> arriving = row_counts("receive_counts", receive_counts, self.team.size());
  const bool has_result = call != Collective::kReduce || root_pe == self.team.pe();
  const Dims shape = out.is_none() && has_result ? result_shape(call, self.team, input, parts, arriving) : Dims{0};
  Array output = input.result(has_result ? out : nb::none(), shape);
  parts = in_elements(std::move(parts), input);
  arriving = in_elements(std::move(arriving), input);
  const TensorView from = input.flat();
  const TensorView to = output.flat();
  const Stream stream = input.stream();
  const std::span row = input.row_shape();
  unlocked([&] {
    switch (call) {
      case Collective::kAllReduce:
        return self.team.all_reduce(to, from, {.op = reduction, .stream = stream, .row_shape = row});
      case Collective::kAllGather:
        return self.team.all_gather(to, from, {.counts = parts, .stream = stream, .row_shape = row});
      case Collective::kReduceScatter:
        return self.team.reduce_scatter(to, from,
                                        {.op = reduction, .counts = parts, .stream = stream, .row_shape = row});
      case Collective::kAllToAll:
        return self.team.all_to_all(
            to, from, {.send_counts = parts, .receive_counts = arriving, .stream = stream, .row_shape = row});
      case Collective::kReduce:
        return self.team.reduce(to, from, root_pe, {.op = reduction, .stream = stream, .row_shape = row});
    }
  });
  return has_result ? output.finish() : nb::none();
}

void broadcast(const TeamHandle& self, nb::handle x, nb::handle root) {
  const int root_pe = integer<int>("root", root);
  Array array("x", x, root_pe == self.team.pe() ? Array::kInput : Array::kOutput);
  const TensorView data = array.flat();
  const BroadcastOptions options{.stream = array.stream(), .row_shape = array.row_shape()};
  unlocked([&] { self.team.broadcast(data, root_pe, options); });
  array.finish();
}

}  // namespace

Loans::~Loans() {
  try {
    if (!empty()) job_->world.quiet();
  } catch (const Error&) {  // A job that has ended has no transfers left.
  }
}

void Loans::quiet(const Team& team) {
  // Other threads may start transfers meanwhile, which this call does not cover.
  std::vector<nb::object> covered = std::exchange(buffers_, {});
  try {
    unlocked([&] { team.quiet(); });
  } catch (const Error&) {
    buffers_.insert(buffers_.end(), covered.begin(), covered.end());
    throw;
  }
}

void bind_teams(nb::module_& module) {
  const nb::class_<TeamHandle> team(module, "Team");
  define(module, "init", join);
  define(module, "use_openmp", use_openmp);
  define(module, "describe", describe);
  define(module, "job_pe", job_pe);
  define(module, "timeout", timeout);
  define(module, "set_timeout", set_timeout);
  define(module, "barrier", barrier);
  define(module, "close", close);
  define(module, "abort", abort);
  define(module, "refuse", refuse);
  define(module, "split", split);
  define(module, "exchange", exchange);
  define(module, "broadcast", broadcast);
}

}  // namespace symfuse::python
