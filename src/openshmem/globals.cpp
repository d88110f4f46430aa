#include "openshmem/globals.h"

#include <link.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <utility>

#include "openshmem/held_writes.h"

namespace symfuse::openshmem {
namespace {

using Pages = std::span<std::byte>;

/// The main program's memory.
struct Image {
  std::vector<Pages> variables;
  std::vector<Pages> constants;
};

Pages pages_between(std::uintptr_t first, std::uintptr_t end) {
  return {reinterpret_cast<std::byte*>(first), end - first};
}

int read_headers(dl_phdr_info* program, std::size_t /*size*/, void* result) {
  Image& image = *static_cast<Image*>(result);
  const std::span headers(program->dlpi_phdr, program->dlpi_phnum);
  const auto page_of = [&](std::uintptr_t offset) { return (program->dlpi_addr + offset) / page_size() * page_size(); };
  // The loader has made the start of a writable segment read-only, as far as it fills whole pages.
  std::uintptr_t relro_end = 0;
  for (const auto& header : headers) {
    if (header.p_type == PT_GNU_RELRO) relro_end = page_of(header.p_vaddr + header.p_memsz);
  }
  for (const auto& header : headers) {
    if (header.p_type != PT_LOAD) continue;
    const std::uintptr_t first = page_of(header.p_vaddr);
    const std::uintptr_t end = page_of(header.p_vaddr + header.p_memsz + page_size() - 1);
    const std::uintptr_t border = (header.p_flags & PF_W) != 0 ? std::clamp(relro_end, first, end) : end;
    if (first < border) image.constants.push_back(pages_between(first, border));
    if (border < end) image.variables.push_back(pages_between(border, end));
  }
  return 1;  // The main program comes first.
}

/// Not memcpy, which a sanitizer would stop at the gaps between variables. It leaves alone the pages that stay zero.
__attribute__((no_sanitize("address", "thread"))) void copy_over_zeros(std::byte* dest, Pages source) {
  const auto* words = reinterpret_cast<const volatile std::uint64_t*>(source.data());
  for (std::size_t i = 0; i < source.size() / sizeof *words; ++i) {
    if (const std::uint64_t word = words[i]; word != 0) reinterpret_cast<std::uint64_t*>(dest)[i] = word;
  }
}

/// A forked child would share the variables with its parent, so it gets a copy, made before the fork.
class Fork {
 public:
  /// As the first to register, this copies after all other handlers have prepared, and is in place before they go on.
  __attribute__((constructor)) static void install() { ::pthread_atfork(prepare, in_parent, in_child); }

  /// Never destroyed, since a program may fork as it exits.
  static inline const std::vector<Pages>* shared = nullptr;

 private:
  static void prepare() {
    if (shared == nullptr) return;
    std::size_t bytes = 0;
    for (const Pages pages : *shared) bytes += pages.size();
    void* const start =
        bytes == 0 ? MAP_FAILED : ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    copy_ = start == MAP_FAILED ? Pages() : Pages(static_cast<std::byte*>(start), bytes);
    for_each_copy([](std::byte* copy, Pages pages) { copy_over_zeros(copy, pages); });
  }

  static void in_parent() {
    if (!copy_.empty()) ::munmap(copy_.data(), copy_.size());
  }

  static void in_child() {
    if (shared == nullptr) return;
    bool failed = copy_.empty();
    for_each_copy([&](std::byte* copy, Pages pages) {
      failed |= ::mremap(copy, pages.size(), pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED, pages.data()) == MAP_FAILED;
    });
    shared = nullptr;
    copy_ = {};
    if (!failed) return;
    std::fputs("symfuse: fork: there is no memory for the child's copy of the global variables\n", stderr);
    std::_Exit(EXIT_FAILURE);
  }

  template <class Visit>
  static void for_each_copy(const Visit& visit) {
    if (copy_.empty()) return;
    std::byte* copy = copy_.data();
    for (const Pages pages : *shared) visit(std::exchange(copy, copy + pages.size()), pages);
  }

  static inline thread_local Pages copy_;
};

bool all_have_one_layout(const Team& world, const Image& image) {
  std::uint64_t hash = 0;
  for (const Pages pages : image.variables) hash = hash * 1000003 + pages.size();
  std::array extremes = {hash, ~hash};
  world.all_reduce(extremes, extremes, {.op = ReduceOp::kMax});
  return extremes[0] == ~extremes[1];
}

}  // namespace

int64_t share_globals(const Team& world, const Port& port, AddressSpace& memory, bool has_threads) {
  static const Image& image = *[] {
    auto* const found = new Image;
    ::dl_iterate_phdr(read_headers, found);
    return found;
  }();
  if (!all_have_one_layout(world, image)) return 0;
  for (const Pages pages : image.constants) memory.add(Area(pages, world.size()));
  int64_t bytes = 0;
  for (const Pages pages : image.variables) {
    Area area(world, port, std::ssize(pages));
    std::optional<HeldWrites> held;
    if (has_threads) held.emplace(pages);
    copy_over_zeros(area.array.data(), pages);
    area.show_at(pages.data(), world.pe());
    held.reset();
    memory.add(std::move(area));
    bytes += std::ssize(pages);
  }
  if (bytes > 0) Fork::shared = &image.variables;
  return bytes;
}

}  // namespace symfuse::openshmem
