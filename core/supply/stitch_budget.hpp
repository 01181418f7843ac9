// Weighs stitching against growing. Stitching saves memory, but costs a driver call for each page. So each
// call is a debt, which requests pay off by their size, a measure of the work that the program does
// meanwhile. A pool that owes more than its credit grows instead, until it seldom has to stitch.
#pragma once

#include <algorithm>
#include <utility>

#include "space/ranges.hpp"

namespace vrampool::core {

class StitchBudget {
 public:
  void note_request(size_t size) {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    size_t& earlier = recent_sizes_[size * kGoldenRatio >> (64 - kRecentBits)];
    bool is_repeat = std::exchange(earlier, size) == size;
    if (is_repeat) repeated_ += size;
    pay(is_repeat ? size : size / kNewSizesPerRepeat);
  }
  void note_calls(uint64_t calls) { debt_ += calls * kBytesPerCall; }
  // Growth is no cure for a small debt, if it wastes much.
  bool is_overdrawn(size_t reserved, size_t card, size_t waste = 0) const {
    // Whatever the sizes, tightness is worth time once the pool has a good part of the card.
    double part = std::min(1.0, kPartsOfCard * static_cast<double>(reserved) / static_cast<double>(card));
    auto granted = static_cast<size_t>(part * part * static_cast<double>(kCreditInPools / 2 * reserved));
    size_t earned = std::min(repeated_, kCreditInPools * reserved);
    return debt_ > worth_of(std::max({kLeastCredit, granted, earned}) + waste);
  }
  void note_waste(size_t waste) { pay(worth_of(waste)); }
  // Whoever trims wants a lean pool, and a smaller one could not pay an old debt.
  void forgive() { debt_ = repeated_ = 0; }

 private:
  // A call takes about as long as writing so much and reading it back.
  static constexpr uint64_t kBytesPerCall = 64 * kMiB;
  // An alias serves again only if sizes repeat, so new ones earn no credit and pay little.
  static constexpr uint64_t kNewSizesPerRepeat = 32, kLeastCredit = 64 * kPageSize;
  static constexpr int kRecentBits = 6;
  // Loops with changing shapes map up to half as much before their aliases serve again.
  static constexpr uint64_t kCreditInPools = 6;
  static constexpr double kPartsOfCard = 5;

  // What it would cost to map so much in the smallest pages.
  static uint64_t worth_of(size_t bytes) { return bytes / kPageSize * kBytesPerCall; }
  void pay(uint64_t amount) { debt_ -= std::min(debt_, amount); }

  uint64_t debt_ = 0, repeated_ = 0;
  std::array<size_t, 1 << kRecentBits> recent_sizes_{};
};

}  // namespace vrampool::core
