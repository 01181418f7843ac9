#include "supply/placement.hpp"

namespace vrampool::core {

void Placement::note_trim(size_t before, size_t after) {
  high_water_ = std::min(high_water_, after);
  fine_high_water_ = fine_in_use_;
  sizes_.note_trim(before, after);
  if (after < before) budget_.forgive();
}

Range* Placement::take_at_hand(size_t size, Lane& source) {
  space_.store.prepare(6);
  if (size <= kLargestSmall) {
    // Small blocks keep to their stream's pages.
    for (Lane* lane : {&source, &space_.clean})
      if (Range* range = lane->bins(true).find(size)) return space_.take(range, size);
    for (Lane* lane : {&source, &space_.clean})
      if (Range* page = page_at_hand(*lane)) return space_.open_small_page(page, size);
    return nullptr;
  }
  // The coarse zone first, which leaves the fine one to the blocks that can use nothing else. Those of a page
  // or more borrow its scraps.
  Zone zone = sizes_.zone_for(size);
  bool looks_at_coarse = zone == kCoarse || (size >= kPageSize && may_borrow(size));
  Range* range = looks_at_coarse ? closest_fit(size, source, kCoarse) : nullptr;
  if (range && zone == kCoarse) sizes_.note_coarse_block(false);
  if (range && zone < sizes_.zone_for(range->size)) range = nullptr;
  if (!range) range = closest_fit(size, source, kFine);
  return range ? space_.take(range, size) : nullptr;
}

// The closer fit leaves less to stitch later.
Range* Placement::closest_fit(size_t size, Lane& source, Zone zone) {
  Range *own = source.bins(false, zone).find(size), *clean = space_.clean.bins(false, zone).find(size);
  return clean && (!own || clean->size < own->size) ? clean : own;
}

Range* Placement::page_at_hand(Lane& lane) {
  for (size_t size : {kPageSize, 2 * kPageSize}) {
    Range* range = lane.bins(false).find(size);
    if (!range) break;
    Address start = maps_pages_ ? round_up(range->start, kPageSize) : range->start;
    if (start + kPageSize <= range->end()) return space_.carve(range, start, kPageSize);
  }
  return nullptr;
}

Range* Placement::take_from_supply(Supply& supply, size_t size, Lane& source, size_t in_use,
                                   const Means& means) {
  bool small = size <= kLargestSmall;
  size_t wanted = in_use + size, reserved = supply.reserved();
  Need need{.size = small ? kPageSize : size,
            .for_small_blocks = small,
            .lane = source,
            .sizes = sizes_,
            .budget = budget_,
            .zone = sizes_.zone_for(size),
            .means = means,
            .room = 0,
            .high_water = std::max(high_water_, wanted),
            .is_peak = wanted > high_water_,
            .may_borrow = may_borrow(size),
            .is_settled = requested_since_peak_ >= reserved};
  Range* range = supply.reuse(need);
  if (!range && means.room) {
    need.room = means.room();
    range = supply.obtain(need);
  }
  if (range && need.zone == kCoarse) sizes_.note_coarse_block(supply.reserved() > reserved);
  if (range && need.is_peak) requested_since_peak_ = 0;
  if (range) high_water_ = need.high_water;
  return range && small ? space_.open_small_page(range, size) : range;
}

}  // namespace vrampool::core
