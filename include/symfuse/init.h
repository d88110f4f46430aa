#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "symfuse/export.h"
#include "symfuse/team.h"

namespace symfuse {

/// The most PEs in a job, and threads in a PE.
inline constexpr int kMaxPes = 512;
inline constexpr int kMaxThreads = 1024;

/// What is left unset comes from the `SYMFUSE_*` variable of the same name, and then from the default.
struct InitOptions {
  /// This PE's number, and how many there are. Without them the job is this PE alone.
  std::optional<int> pe{};
  std::optional<int> pes{};
  /// `tcp://host:port`, where PE 0 listens until all have joined.
  std::optional<std::string> rendezvous{};
  /// A secret that all PEs of the job have. The keys of their connections come from it, and it never travels.
  std::optional<std::string> token{};
  /// Replaces the rendezvous: fills `all` with every PE's `mine`, in PE order. Called only during `init`. It
  /// carries the job's key, so unless all PEs have a token, nobody else may be able to read it.
  std::function<void(std::span<std::byte> all, std::span<const std::byte> mine)> all_gather{};

  std::optional<int> threads{};
  /// Whether to bind the workers to this PE's share of the cores, and until the job ends, the calling thread and those
  /// of `use_threads`.
  std::optional<bool> bind{};
  /// Which share of the cores this PE takes, modulo their number. By default its own number.
  std::optional<int> core_share{};
  /// Caps the instruction set of the whole job: "portable", "avx2", "avxvnni", "avx512", "avx512bf16", "amx" or "neon".
  /// AMX is used only if every PE names it.
  std::optional<std::string> isa{};
  /// "auto" is shared memory within a host, and TLS between hosts. "ucx" is for RDMA, and is not encrypted. A job on
  /// one host sends everything through "tls" or "ucx" if it names them. "shm" refuses other hosts, and "delayed" maps
  /// no peer and delivers late and out of order, to test protocols.
  std::optional<std::string> transport{};
  /// A file for the job's timeline, which Perfetto opens. Each PE adds its part when it closes or leaves the job.
  std::optional<std::string> trace{};

  /// See `TeamOptions`. The timeout also bounds the rendezvous.
  std::optional<std::int64_t> workspace_bytes{};
  std::optional<Seconds> timeout{};

  /// A thread that has been waiting for a while calls this every 50 ms or sooner. True ends the wait with
  /// `kInterrupted`; in a collective call, that fails the job.
  std::function<bool()> interrupted{};
  /// The same for a calling thread that has been computing for a while, about every 100 ms. It holds the job's threads
  /// then, so this must neither call the library nor wait for a thread that does. A team of one PE stays usable.
  std::function<bool()> interrupted_computing{};

  /// For an `all_gather` through a store that anyone can reach, as PyTorch's: the store's host, or "" if it has none.
  /// PEs on several hosts then need a token, and use the network that leads there.
  std::optional<std::string> store_host{};
};

/// Joins a job and returns the team of all its PEs. A process can hold several jobs, at once or in turn.
SYMFUSE_API Team init(const InitOptions& options = {});

/// Runs `body` on `pes` PEs that are threads of this process, and rethrows the exception that ended the job, if any.
/// They share one mapping of the heap, so ThreadSanitizer sees races between them.
SYMFUSE_API void run_threads(int pes, const std::function<void(Team&)>& body, const InitOptions& options = {});

}  // namespace symfuse
