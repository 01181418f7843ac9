// The most bytes that were in use within any number of launches back.
#pragma once

#include <vector>

#include "space/ranges.hpp"

namespace vrampool::core {

class RecentUse {
 public:
  void note(uint64_t now, size_t bytes) {
    bytes = round_down(bytes, kPageSize);  // which bounds their number
    while (!peaks_.empty() && peaks_.back().bytes <= bytes) peaks_.pop_back();
    peaks_.push_back({now, bytes});
  }
  size_t most_since(uint64_t then) const {
    auto peak = std::ranges::lower_bound(peaks_, then, {}, &Peak::at);
    return peak == peaks_.end() ? 0 : peak->bytes;
  }

 private:
  struct Peak {
    uint64_t at;
    size_t bytes;
  };
  std::vector<Peak> peaks_;  // each later and lower than the one before
};

}  // namespace vrampool::core
