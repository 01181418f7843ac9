// Chooses the sizes of new pages. A page costs the driver the same at any size, so large ones are fast. But a
// live block pins every page that it touches, and some ten pages are partly free at a program's peak.
#pragma once

#include <algorithm>

#include "space/ranges.hpp"

namespace vrampool::core {

// Only tests change these, to reach every kind of page on a small device.
struct PageRules {
  std::array<size_t, kZones> least_block{0, 16 * kMiB, 4096 * kMiB};
  std::array<size_t, kZones> largest_page{kPageSize, 32 * kMiB, 64 * kMiB};
  // A page is at most such a share of its block or of the pool, whichever is more. That keeps the waste at a
  // peak near 1%, at any scale.
  size_t pages_per_block = 32, pages_per_pool = 384;
  // A program that is only loading, or that trims again and again, has this many in place of the pool's.
  size_t pages_in_a_hurry = 64;
  // Under a limit, or on a small card, a partly free page costs more than time.
  size_t pages_per_ceiling = 256;
  size_t least_trim = 128 * kMiB;  // to count as giving memory back
};

// How to cut one growth into pages.
struct Cut {
  size_t largest = kPageSize;
  bool ends_small = false;   // the last page is a smallest one, since the next block will share it
  bool is_standard = false;  // each page is a power of two
};

class PageSizes {
 public:
  explicit PageSizes(const PageRules& rules) : rules_(rules) {}

  // The coarsest zone whose pages such a block may pin.
  Zone zone_for(size_t block) const {
    return (block >= rules_.least_block[1]) + (block >= rules_.least_block[2]);
  }
  // The finest that has such pages.
  Zone zone_of(size_t page) const {
    return (page > rules_.largest_page[0]) + (page > rules_.largest_page[1]);
  }
  size_t largest_page() const { return rules_.largest_page.back(); }
  // `ceiling`: the most that the pool could ever hold.
  Cut cut(Zone zone, size_t block, size_t reserved, size_t ceiling) const;
  // For a pool that may overflow. A page in host memory serves only one of its own size, and is slow to make.
  Cut standard_cut(Zone zone, size_t block, size_t reserved, size_t ceiling) const;
  // What growth is rounded up to. It is more than a smallest page only for such a pool, or memory that is
  // coming back.
  size_t step(Cut cut, size_t reserved) const;

  // A block that may have large pages was placed, with or without growth.
  void note_placement(bool grew) {
    streak_ = grew ? std::min(streak_ + 1, 2 * kLoading) : std::max(streak_ - 2, 0);
  }
  void note_request(size_t block) { requested_ += block; }
  void note_trim(size_t before, size_t after);

 private:
  static constexpr int kLoading = 24, kHabit = 3;

  bool has_habit() const { return trims_ == kHabit && requested_ <= most_requested_; }

  const PageRules rules_;
  int streak_ = 0;  // of blocks that grew the pool
  int trims_ = 0;   // in a row, each soon after the one before
  size_t last_peak_ = 0, last_trough_ = 0;
  // Bytes since the last of those trims, and how many end the habit.
  uint64_t requested_ = 0, most_requested_ = 0;
};

}  // namespace vrampool::core
