// Guesses when a block will next be used. Loops defeat "least recently used", so it goes by what followed the
// last times that the same kernel visited the same block. A visit is one or more launches in a row.
#pragma once

#include <optional>
#include <vector>

#include "space/ranges.hpp"

namespace vrampool::core {

// Its time is counted in launches.
class Forecast {
 public:
  void note_use(Range& block, uintptr_t kernel, uint32_t now) {
    uint32_t user = static_cast<uint32_t>(kernel * kMixer >> 32) | 1, gap = now - block.used_at;
    block.is_newly_visited = block.used_by != user || gap > 1;
    if (block.used_by && block.is_newly_visited) note_gap(block, gap);
    block.used_at = now;
    block.used_by = user;
    block.is_left_off_card = false;
  }

  // From its latest visit to its next use, if that kernel has been there before.
  std::optional<uint32_t> gap_of(const Range& block) const {
    if (!block.used_by || records_.empty()) return std::nullopt;
    const Record& record = records_[key_of(block) >> (64 - kBits)];
    if (record.key != static_cast<uint32_t>(key_of(block))) return std::nullopt;
    return std::min(record.gap, record.gap_before);  // one long gap is a pause, as between a model's turns
  }

  // A block that was last used at `resumed` had to be fetched. True if that continues a sweep: a program that
  // goes through its blocks in the order of last time, or like a backward pass in the opposite one.
  bool note_fetch(uint32_t resumed, uint32_t now) {
    Sweep last = std::exchange(last_fetch_, {resumed, now});
    for (Sweep before : {sweep_, last})  // a stray fetch does not end one
      if (distance(resumed, before.resumed) <= 2 * (now - before.at) + 2) {
        sweep_ = {resumed, now, now - resumed, is_before(resumed, before.resumed)};
        return true;
      }
    return false;
  }

  bool sweeps_backward() const { return sweep_.is_backward; }

  // When the sweep will reach the block. None if there is no sweep, or the block is not in its way.
  std::optional<uint32_t> swept_in(const Range& block, uint32_t now) const {
    bool is_in_its_way = sweep_.is_backward
                             ? !is_before(sweep_.resumed, block.used_at)
                             : !is_before(block.used_at, sweep_.resumed) &&
                                   is_before(block.made_at, sweep_.resumed + (now - sweep_.resumed) / 2);
    if (!is_in_its_way || now - sweep_.at >= sweep_.lasts) return std::nullopt;
    return distance(block.used_at, sweep_.resumed);
  }

  // From now. With nothing better to go by, the longer it has been idle, the later.
  uint64_t next_use(const Range& block, uint32_t now) const {
    uint32_t idle = now - block.used_at;
    std::optional<uint32_t> gap = gap_of(block), swept = swept_in(block, now);
    if (gap && idle <= *gap + *gap / 16) return *gap - std::min(*gap, idle);
    // A block that is overdue may have dropped out of the loop. One that a sweep has only just passed may
    // yet be used again.
    return std::min<uint64_t>(swept.value_or(UINT32_MAX), (gap ? 2 : swept ? 16 : 1) * uint64_t{idle});
  }

 private:
  static constexpr int kBits = 17;
  static constexpr uint64_t kMixer = 0x9E3779B97F4A7C15;

  struct Record {
    uint32_t key = 0, gap = 0, gap_before = 0;
  };
  struct Sweep {
    uint32_t resumed = 0, at = 0, lasts = 0;
    bool is_backward = false;
  };
  // The count wraps.
  static bool is_before(uint32_t one, uint32_t other) { return static_cast<int32_t>(one - other) < 0; }
  static uint32_t distance(uint32_t one, uint32_t other) { return std::min(one - other, other - one); }
  static uint64_t key_of(const Range& block) {
    return ((block.start / kAlignment + block.size * kMixer) * kMixer + block.used_by) * kMixer;
  }

  void note_gap(const Range& block, uint32_t gap) {
    records_.resize(size_t{1} << kBits);
    Record& record = records_[key_of(block) >> (64 - kBits)];
    auto key = static_cast<uint32_t>(key_of(block));
    record = {key, gap, record.key == key ? record.gap : gap};
  }

  Sweep sweep_, last_fetch_;
  std::vector<Record> records_;  // a later one displaces any other with its slot, so it never grows
};

}  // namespace vrampool::core
