#include "supply/page_sizes.hpp"

namespace vrampool::core {

Cut PageSizes::cut(size_t block, size_t reserved, size_t ceiling, size_t overflow,
                   bool has_given_up_stitching) const {
  bool is_trimming = trims_in_a_row_ >= kTrimming && requested_ <= most_requested_;
  bool is_huge = block >= rules_.pages_in_a_hurry * rules_.largest_page;
  size_t most =
      std::min(rules_.largest_page / (is_trimming || is_huge ? 1 : 2), ceiling / rules_.pages_per_ceiling);
  auto page_of = [&](size_t wanted) {
    return std::max(round_down(std::min(wanted, most), kPageSize), kPageSize);
  };
  size_t pool = reserved + block, hurried = pool / rules_.pages_in_a_hurry;

  // A page in host memory serves only one of its own size, and is slow to make. Such pages waste more, so the
  // overflow must have room for that.
  constexpr size_t kLeastPagesInOverflow = 32;
  size_t standard = std::bit_floor(page_of(hurried));
  if (overflow >= kLeastPagesInOverflow * standard) return {standard, standard, true};

  if (is_trimming) {
    size_t page = page_of(std::max(hurried, before_trim_ / rules_.pages_in_a_hurry));
    return {page, pool + page <= before_trim_ ? page : kPageSize};
  }
  bool is_in_a_hurry = block >= reserved || growths_in_a_row_ >= kLoading || has_given_up_stitching;
  return {page_of((is_in_a_hurry ? hurried : pool / rules_.pages_per_pool) + kPageSize / 2)};
}

void PageSizes::note_trim(size_t before, size_t after) {
  // Beside so much work, growing again costs little.
  constexpr size_t kRequestedPerByteTrimmed = 64;
  growths_in_a_row_ = 0;
  // An empty pool has nothing left of the program that kept trimming.
  if (before == 0 || requested_ > most_requested_) trims_in_a_row_ = 0;
  if (before - after < rules_.least_trim) return;
  ++trims_in_a_row_;
  before_trim_ = before;
  requested_ = 0;
  most_requested_ = kRequestedPerByteTrimmed * (before - after);
}

}  // namespace vrampool::core
