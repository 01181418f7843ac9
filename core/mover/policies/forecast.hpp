// Guesses when a block will next be used. Loops defeat "least recently used", so it goes by what followed the
// last time that the same kernel used the same address.
#pragma once

#include <vector>

#include "space/ranges.hpp"

namespace vrampool::core {

class Forecast {
 public:
  void note_use(Range& block, uintptr_t kernel, uint32_t now) {
    if (gaps_.empty()) gaps_.resize(size_t{1} << kBits);
    if (block.used_by && block.used_at != now)
      gaps_[key_of(block) >> (64 - kBits)] = {static_cast<uint32_t>(key_of(block)), now - block.used_at};
    block.used_at = now;
    block.used_by = static_cast<uint32_t>(kernel * kMixer >> 32) | 1;
  }

  // In launches. With nothing better to go by, the longer it has been idle, the later.
  uint32_t next_use(const Range& block, uint32_t now) const {
    uint32_t idle = now - block.used_at;
    Gap gap = block.used_by ? gaps_[key_of(block) >> (64 - kBits)] : Gap{};
    bool is_known =
        gap.key == static_cast<uint32_t>(key_of(block)) && idle <= gap.launches + gap.launches / 4;
    return is_known ? gap.launches - std::min(gap.launches, idle) : idle;
  }

 private:
  static constexpr int kBits = 17;
  static constexpr uint64_t kMixer = 0x9E3779B97F4A7C15;

  struct Gap {
    uint32_t key = 0, launches = 0;
  };
  static uint64_t key_of(const Range& block) {
    return (block.start / kAlignment + block.used_by * kMixer) * kMixer;
  }

  std::vector<Gap> gaps_;  // a later one displaces any other with its slot, so it never grows
};

}  // namespace vrampool::core
