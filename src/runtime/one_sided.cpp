// A team's one-sided calls: they check their arguments and hand them to the transport or the copy engine.

#include "base/errors.h"
#include "base/overlap.h"
#include "runtime/gpu/job_gpu.h"
#include "runtime/group.h"
#include "symfuse/team.h"

namespace symfuse {
namespace detail {
namespace {

/// The checks of one call. A refusal leaves the job usable.
class Access {
 public:
  Access(Group& group, std::string_view call) : group_(group), job_(group.job()), call_(call) { group.check_usable(); }

  Job& job() const { return job_; }
  Transport& transport() const { return job_.transport(); }

  template <class... Args>
  void require(bool condition, fmt::format_string<Args...> format, Args&&... args) const {
    if (__builtin_expect(!condition, 0)) refuse(format, fmt::make_format_args(args...));
  }

  /// Checks that `rank` has the first `bytes` of `region`, and returns its number in the job.
  int target(int rank, const Region& region, int64_t bytes) const {
    require(rank >= 0 && rank < group_.size(), "PE {} is out of range in a team of {}", rank, group_.size());
    require(bytes <= region.bytes, "{} bytes do not fit the symmetric span of {}", bytes, region.bytes);
    const int pe = group_.pes()[rank];
    if (const GpuSegment* segment = region.gpu_segment) {
      require(&segment->owner().job() == &job_, "the array belongs to another job");
      require(segment->base(pe) != nullptr, "the array belongs to a closed team, or one without PE {}", pe);
    }
    if (region.segment == nullptr) return pe;
    require(&region.segment->board() == &job_.board(), "the array belongs to another job");
    require(region.segment->has(pe), "the array belongs to a team without PE {}", pe);
    return pe;
  }

  /// `target`, for a region that must be one element.
  int word_target(int rank, const Region& region, int width) const {
    require(region.bytes == width, "expected one element, not {}; pick it with at()", region.bytes / width);
    require_host(region);
    return target(rank, region, width);
  }

  void require_host(const Region& region) const {
    require(region.gpu_segment == nullptr, "the array is on a GPU, and this call takes arrays on the host");
  }

  /// For the other side of a transfer with a host array. Only a job that uses a GPU pays for asking.
  void require_host(std::span<const std::byte> local) const {
    const JobGpu* const used = JobGpu::of(job_);
    require(used == nullptr || local.empty() || used->gpu().locate(local.data()).is_cpu(),
            "the array is on the host, and the other side of the transfer is on a GPU");
  }

  /// A transfer that moves in pieces would overwrite what it has yet to read, unless it copies each onto itself.
  void require_apart(int pe, const void* dest, const void* source, const Strided& layout, int64_t element_size) const {
    if (pe != job_.pe() || (dest == source && layout.dest_stride == layout.source_stride)) return;
    const auto blocks = [&](const void* first, int64_t stride) {
      const Dims shape{layout.count, layout.block, element_size};
      return Footprint("", ConstTensorView(first, DType::kUInt8, shape, {stride * element_size, element_size, 1}));
    };
    require(!blocks(dest, layout.dest_stride).overlaps(blocks(source, layout.source_stride)),
            "the source and the destination share memory, and must not overlap");
  }
  void require_apart(int pe, const void* dest, const void* source, int64_t bytes) const {
    require_apart(pe, dest, source, {.count = 1, .block = bytes}, 1);
  }

  /// A transfer with an array on a GPU.
  void copy_on_gpu(void* dest, const void* source, int64_t bytes, Stream stream, bool blocking) const {
    JobGpu::of(job_)->start_transfer(dest, source, bytes, stream);
    if (blocking) finish_gpu_transfers();
  }

  void finish_gpu_transfers() const {
    if (JobGpu::of(job_) == nullptr) return;
    JobGpu::of(job_)->drain();
    job_.check_usable();
  }

  /// The bytes from the start of the first block to the end of the last.
  int64_t extent(const Strided& layout, int64_t stride, int64_t element_size) const {
    require(layout.count >= 0 && layout.block >= 0 && stride >= 0,
            "the count {}, block {} and stride {} cannot be negative", layout.count, layout.block, stride);
    if (layout.count == 0 || layout.block == 0) return 0;
    int64_t bytes = 0;
    const bool overflows = __builtin_mul_overflow(layout.count - 1, stride, &bytes) ||
                           __builtin_add_overflow(bytes, layout.block, &bytes) ||
                           __builtin_mul_overflow(bytes, element_size, &bytes);
    require(!overflows, "{} blocks at a stride of {} overflow 64 bits", layout.count, stride);
    return bytes;
  }

 private:
  [[noreturn]] void refuse(fmt::string_view format, fmt::format_args args) const {
    job_.quiet();  // The caller's buffers may not outlive the exception.
    fail(ErrorCode::kInvalidArgument, "{}: {}", call_, fmt::vformat(format, args));
  }

  Group& group_;
  Job& job_;
  std::string_view call_;
};

Address address_of(const Region& region) { return {region.segment, region.offset}; }
std::byte* on_gpu(const Region& region, int pe) { return region.gpu_segment->base(pe) + region.offset; }

/// The flag's value, extended to 64 bits as the condition's is.
std::uint64_t read_flag(const Region& flag, const Condition& condition) {
  if (condition.width == 8) return load_flag(flag.local);
  return condition.is_signed ? static_cast<std::uint64_t>(load_flag<std::int32_t>(flag.local))
                             : load_flag<std::uint32_t>(flag.local);
}

bool satisfies(std::uint64_t value, const Condition& condition) {
  const std::uint64_t flip = condition.is_signed ? std::uint64_t{1} << 63 : 0;  // Then unsigned order is signed order.
  const std::uint64_t left = value ^ flip;
  const std::uint64_t right = condition.value ^ flip;
  switch (condition.compare) {
    case Compare::kEqual:
      return left == right;
    case Compare::kNotEqual:
      return left != right;
    case Compare::kLess:
      return left < right;
    case Compare::kLessEqual:
      return left <= right;
    case Compare::kGreater:
      return left > right;
    case Compare::kGreaterEqual:
      return left >= right;
  }
  fail(ErrorCode::kInvalidArgument, "{} is not a comparison", static_cast<int>(condition.compare));
}

}  // namespace

Region slice(const Region& region, int64_t first, int64_t count, int64_t element_size) {
  const int64_t size = region.bytes / element_size;
  require(first >= 0 && count >= 0 && first <= size && count <= size - first,
          "slice: {} elements from {} are out of range in a span of {}", count, first, size);
  const int64_t skipped = first * element_size;
  return {region.segment, region.offset + skipped, count * element_size,
          static_cast<std::byte*>(region.local) + skipped, region.gpu_segment};
}

Device device_of(const Region& region) {
  return region.gpu_segment != nullptr ? region.gpu_segment->owner().gpu().device() : Device();
}

}  // namespace detail

using detail::Access;
using detail::address_of;
using detail::on_gpu;
using detail::read_flag;
using detail::satisfies;

void Team::put_bytes(const Region& dest, Bytes source, int pe, Mode mode, Stream stream) const {
  const Access access(group(), mode == Mode::kAsync ? "put_async" : "put");
  const int target = access.target(pe, dest, std::ssize(source));
  if (source.empty()) return;
  if (mode == Mode::kAsync || dest.gpu_segment != nullptr)
    access.require_apart(target, dest.local, source.data(), std::ssize(source));
  if (dest.gpu_segment != nullptr)
    return access.copy_on_gpu(on_gpu(dest, target), source.data(), std::ssize(source), stream, mode == Mode::kBlocking);
  access.require_host(source);
  if (mode == Mode::kAsync) return access.job().copy_engine().put(target, address_of(dest), source);
  const detail::Traced traced({access.job().trace()}, detail::Activity::kTransfer, "put");
  access.transport().put(target, address_of(dest), source);
}

void Team::get_bytes(std::span<std::byte> dest, const Region& source, int pe, Mode mode, Stream stream) const {
  const Access access(group(), mode == Mode::kAsync ? "get_async" : "get");
  const int target = access.target(pe, source, std::ssize(dest));
  if (dest.empty()) return;
  if (mode == Mode::kAsync || source.gpu_segment != nullptr)
    access.require_apart(target, dest.data(), source.local, std::ssize(dest));
  if (source.gpu_segment != nullptr)
    return access.copy_on_gpu(dest.data(), on_gpu(source, target), std::ssize(dest), stream, mode == Mode::kBlocking);
  access.require_host(dest);
  if (mode == Mode::kAsync) return access.job().copy_engine().get(target, dest, address_of(source));
  const detail::Traced traced({access.job().trace()}, detail::Activity::kTransfer, "get");
  access.transport().get(target, dest, address_of(source));
  access.job().check_usable();
}

void Team::put_blocks(const Region& dest, Bytes source, const Strided& layout, std::int64_t element_size,
                      int pe) const {
  const Access access(group(), "put_strided");
  access.require_host(dest);
  access.require_host(source);
  const std::int64_t local = access.extent(layout, layout.source_stride, element_size);
  access.require(local <= std::ssize(source), "{} bytes do not fit the source of {}", local, source.size());
  const int target = access.target(pe, dest, access.extent(layout, layout.dest_stride, element_size));
  access.require_apart(target, dest.local, source.data(), layout, element_size);
  for (std::int64_t i = 0; local > 0 && i < layout.count; ++i) {
    access.transport().put(target, address_of(dest) + i * layout.dest_stride * element_size,
                           source.subspan(i * layout.source_stride * element_size, layout.block * element_size));
  }
}

void Team::get_blocks(std::span<std::byte> dest, const Region& source, const Strided& layout, std::int64_t element_size,
                      int pe) const {
  const Access access(group(), "get_strided");
  access.require_host(source);
  access.require_host(dest);
  const std::int64_t local = access.extent(layout, layout.dest_stride, element_size);
  access.require(local <= std::ssize(dest), "{} bytes do not fit the destination of {}", local, dest.size());
  const int target = access.target(pe, source, access.extent(layout, layout.source_stride, element_size));
  access.require_apart(target, dest.data(), source.local, layout, element_size);
  for (std::int64_t i = 0; local > 0 && i < layout.count; ++i) {
    const std::span block = dest.subspan(i * layout.dest_stride * element_size, layout.block * element_size);
    const detail::Address there = address_of(source) + i * layout.source_stride * element_size;
    if (!access.transport().start_get(target, block, there)) access.transport().get(target, block, there);
  }
  access.transport().finish_started();
  access.job().check_usable();
}

void Team::signal(const SymmetricSpan<std::uint64_t>& flag, std::uint64_t value, SignalOp op, int pe) const {
  put_signal_bytes({}, {}, flag.region_, value, op, pe, {});
}

void Team::put_signal_bytes(const Region& dest, Bytes source, const Region& flag, std::uint64_t value, SignalOp op,
                            int pe, Stream stream) const {
  const Access access(group(), "signal");
  access.target(pe, dest, std::ssize(source));
  const int target = access.word_target(pe, flag, sizeof value);
  if (dest.gpu_segment != nullptr) {
    put_bytes(dest, source, pe, Mode::kAsync, stream);
  } else if (!source.empty()) {
    access.require_host(source);
  }
  access.finish_gpu_transfers();
  access.job().copy_engine().drain();
  if (dest.segment == nullptr || source.empty()) return access.transport().signal(target, address_of(flag), value, op);
  access.transport().put_signal(target, address_of(dest), source, address_of(flag), value, op);
}

void Team::fence() const {
  const Access access(group(), "fence");
  access.finish_gpu_transfers();
  access.job().copy_engine().drain();
  access.transport().fence();
}

void Team::quiet() const {
  const Access access(group(), "quiet");
  access.job().quiet();
  access.job().check_usable();
}

std::uint64_t Team::atomic_bits(const Region& word, detail::AtomicOp op, int width, std::uint64_t value,
                                std::uint64_t expected, int pe) const {
  const Access access(group(), "atomic");
  const int target = access.word_target(pe, word, width);
  const std::uint64_t before = access.transport().atomic(target, address_of(word), {op, width, value, expected});
  access.job().check_usable();
  return before;
}

std::uint64_t Team::wait_for(const Region& flag, const detail::Condition& condition, const WaitOptions& options) const {
  const Access access(group(), "wait_until");
  access.word_target(pe(), flag, condition.width);
  const Seconds timeout = options.timeout.value_or(detail::Deadline::kNever);
  access.require(timeout.count() >= 0, "the timeout is {} s, expected 0 or more", timeout.count());
  std::uint64_t value = 0;
  const auto ready = [&] { return satisfies(value = read_flag(flag, condition), condition); };
  // Any member may be the one that was to set the flag.
  const auto awaited = [&](int /*rank*/) { return !ready(); };
  const detail::Wait wait{"wait_until", group_->pes(), awaited, timeout, {}, options.failure};
  if (!options.failure.empty()) {
    access.job().await(ready, wait);
    return value;
  }
  if (access.job().wait(ready, wait)) return value;
  access.job().quiet();
  detail::fail(ErrorCode::kTimeout, "wait_until: timed out after {} s; the flag is {}", timeout.count(),
               condition.is_signed ? std::to_string(static_cast<std::int64_t>(value)) : std::to_string(value));
}

bool Team::holds(const Region& flag, const detail::Condition& condition) const {
  const Access access(group(), "test");
  access.word_target(pe(), flag, condition.width);
  const auto pending = [&](int /*rank*/) { return !satisfies(read_flag(flag, condition), condition); };
  if (!pending(0)) return true;
  if (access.job().network() != nullptr) access.job().network()->poll();
  if (access.job().presence_check_due()) access.job().check_presence({"test", group_->pes(), pending});
  return false;
}

void* Team::mapped(const Region& region, int pe) const {
  const Access access(group(), "peer_pointer");
  const int target = access.target(pe, region, 0);
  if (region.gpu_segment != nullptr) return region.gpu_segment->is_direct(target) ? on_gpu(region, target) : nullptr;
  return region.segment == nullptr ? nullptr : access.transport().peer_pointer(target, address_of(region));
}

}  // namespace symfuse
