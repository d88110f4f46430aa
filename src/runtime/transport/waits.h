#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <bitset>
#include <cstdint>
#include <mutex>

#include "symfuse/init.h"

namespace symfuse::detail {

using PeSet = std::bitset<kMaxPes>;

/// Whom a PE's threads are asleep for. It has one writer, may lie in shared memory, and starts as zeros.
class ShownWaits {
 public:
  void show(const PeSet& awaited) {
    const auto words = std::bit_cast<std::array<std::uint64_t, kWords>>(awaited);
    for (int i = 0; i < kWords; ++i) words_[i].store(words[i], std::memory_order_relaxed);
    beat_.fetch_add(1, std::memory_order_release);  // Pairs with `beat`.
  }

  /// Changes with every `show`, which tells a PE that waits from one that stopped while it did.
  std::uint64_t beat() const { return beat_.load(std::memory_order_acquire); }

  PeSet awaited() const {
    std::array<std::uint64_t, kWords> words{};
    for (int i = 0; i < kWords; ++i) words[i] = words_[i].load(std::memory_order_relaxed);
    return std::bit_cast<PeSet>(words);
  }

 private:
  static constexpr int kWords = kMaxPes / 64;

  std::array<std::atomic<std::uint64_t>, kWords> words_;
  std::atomic<std::uint64_t> beat_;
};

/// The threads of this PE that sleep in a wait.
class Sleepers {
 public:
  /// One of them.
  class Entry {
   public:
    explicit Entry(Sleepers& all) : all_(all) {
      const std::lock_guard lock(all_.mutex_);
      next_ = all_.first_;
      all_.first_ = this;
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

    ~Entry() {
      const std::lock_guard lock(all_.mutex_);
      Entry** link = &all_.first_;
      while (*link != this) link = &(*link)->next_;
      *link = next_;
      all_.show();
    }

    /// Before each nap.
    void awaits(const PeSet& pes) {
      const std::lock_guard lock(all_.mutex_);
      awaited_ = pes;
      all_.show();
    }

   private:
    friend class Sleepers;

    Sleepers& all_;
    Entry* next_;
    PeSet awaited_;
  };

  explicit Sleepers(ShownWaits& shown) : shown_(shown) {}

 private:
  void show() {
    PeSet awaited;
    for (const Entry* entry = first_; entry != nullptr; entry = entry->next_) awaited |= entry->awaited_;
    shown_.show(awaited);
  }

  ShownWaits& shown_;
  std::mutex mutex_;
  Entry* first_ = nullptr;
};

}  // namespace symfuse::detail
