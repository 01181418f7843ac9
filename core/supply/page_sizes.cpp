#include "supply/page_sizes.hpp"

namespace vrampool::core {

Cut PageSizes::cut(Zone zone, size_t block, size_t reserved, size_t ceiling) const {
  size_t page = std::max(block / rules_.pages_per_block, (reserved + block) / rules_.pages_per_pool);
  if (streak_ >= kLoading) page = std::max(page, (reserved + block) / rules_.pages_in_a_hurry);
  if (has_habit()) page = std::max(page, last_peak_ / rules_.pages_in_a_hurry);
  page = std::min(page, ceiling / rules_.pages_per_ceiling);
  page = std::clamp(round_down(page + kPageSize / 2, kPageSize), kPageSize, rules_.largest_page[zone]);
  return {page, !has_habit() && block % kPageSize != 0};
}

Cut PageSizes::standard_cut(Zone zone, size_t block, size_t reserved, size_t ceiling) const {
  size_t page = std::min((reserved + block) / rules_.pages_in_a_hurry, ceiling / rules_.pages_per_ceiling);
  return {std::bit_floor(std::clamp(page, kPageSize, rules_.largest_page[zone])), false, true};
}

size_t PageSizes::step(Cut cut, size_t reserved) const {
  if (cut.is_standard) return cut.largest;
  if (!has_habit() || reserved >= last_peak_) return kPageSize;
  size_t regrown = reserved - std::min(reserved, last_trough_);
  return std::clamp(round_down(regrown / 2, kPageSize), kPageSize, cut.largest);
}

void PageSizes::note_trim(size_t before, size_t after) {
  // Beside so much work, growing again costs little.
  constexpr size_t kRequestedPerByteTrimmed = 64;
  streak_ = 0;
  // An empty pool has nothing left of the program that had the habit.
  if (before == 0 || requested_ > most_requested_) trims_ = 0;
  if (before - after < rules_.least_trim) return;
  trims_ = std::min(trims_ + 1, kHabit);
  last_peak_ = before;
  last_trough_ = after;
  requested_ = 0;
  most_requested_ = kRequestedPerByteTrimmed * (before - after);
}

}  // namespace vrampool::core
