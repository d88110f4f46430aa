#pragma once

#include <map>

#include "job/cache_access.h"
#include "job/orders.h"

namespace symfuse::llama {

/// One PE's part of all KV caches, and the steps of attention. Their addresses are this PE's own.
class Caches {
 public:
  /// Keys and values in ggml's layout, row after row.
  struct Rows {
    std::vector<std::uint8_t> keys;
    std::vector<std::uint8_t> values;
  };

  explicit Caches(Team world) : world_(std::move(world)) {}

  void make(const MakeCache& order);
  void put(const PutRows& order, Attachment& attachment);
  /// They last until the next call.
  const Rows& get(const GetRows& order, Attachment& attachment);
  void drop(Id id) { caches_.erase(id); }

  /// Before a replay.
  void take_accesses(int count, Attachment& attachment);
  void run(const Store& step);
  void run(const Attend& step);
  void run(const AttendArrays& step) const;

 private:
  const Team world_;
  std::map<Id, KvCache> caches_;
  std::vector<CacheAccess> accesses_;
  Rows rows_;
};

}  // namespace symfuse::llama
