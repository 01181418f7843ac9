// Chooses the sizes of new pages. A page costs the driver the same at any size, so large ones are fast. But a
// live block pins every page that it touches, and some ten to twenty pages are partly free at a program's
// peak.
#pragma once

#include <algorithm>

#include "space/ranges.hpp"

namespace vrampool::core {

// Only tests change these, to reach every kind of page on a small device.
struct PageRules {
  size_t least_coarse_block = 16 * kMiB;
  // Since such a block may come to pin any of them, pages of more than half this size are made only for a
  // block that fills very many, or to go back soon.
  size_t largest_page = 64 * kMiB;
  // A page is such a share of the pool, which keeps the waste at a peak under 1% at any scale. Growth that is
  // unlikely to leave holes, or that a program does often, is in a hurry.
  size_t pages_per_pool = 384, pages_in_a_hurry = 64;
  // Under a limit, or on a small card, a partly free page costs more than time.
  size_t pages_per_ceiling = 256;
  size_t least_trim = 128 * kMiB;  // to count as giving memory back
};

// How to cut one growth into pages.
struct Cut {
  size_t largest = kPageSize;
  size_t step = kPageSize;   // what the growth is rounded up to
  bool is_standard = false;  // each page is a power of two

  Zone zone() const { return largest > kPageSize ? kCoarse : kFine; }
  size_t round(size_t bytes, size_t most) const {
    return round_up(bytes, step) <= most ? round_up(bytes, step) : bytes;
  }
};

class PageSizes {
 public:
  explicit PageSizes(const PageRules& rules) : rules_(rules) {}

  // The coarsest zone whose pages such a block may pin.
  Zone zone_for(size_t block) const { return block >= rules_.least_coarse_block ? kCoarse : kFine; }
  size_t largest_page() const { return rules_.largest_page; }
  // `ceiling`: the most that the pool could ever hold. `overflow`: how much may lie in host memory.
  Cut cut(size_t block, size_t reserved, size_t ceiling, size_t overflow, bool has_given_up_stitching) const;

  void note_coarse_block(bool grew) { growths_in_a_row_ = grew ? growths_in_a_row_ + 1 : 0; }
  void note_request(size_t block) { requested_ += block; }
  void note_trim(size_t before, size_t after);

 private:
  // So many blocks that each grow the pool are weights being loaded, which leave no holes.
  static constexpr size_t kLoading = 12;
  // After so many trims, each soon after the last, new pages will soon go back too.
  static constexpr size_t kTrimming = 3;

  const PageRules rules_;
  size_t growths_in_a_row_ = 0, trims_in_a_row_ = 0;
  size_t before_trim_ = 0;
  // Bytes since the last of those trims, and how many end the row.
  uint64_t requested_ = 0, most_requested_ = 0;
};

}  // namespace vrampool::core
