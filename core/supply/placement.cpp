#include "supply/placement.hpp"

namespace vrampool::core {
namespace {

// When more is in use than ever before, the pool grows by up to this fraction beyond it rather than stitch.
// At other times it does not: each growth changes later placements, and a repeating program must settle.
constexpr size_t kSlackDivisor = 100;

}  // namespace

Range* Placement::take_at_hand(size_t size, Lane& source) {
  space_.store.prepare(6);
  bool small = size <= kLargestSmall;
  Range* range = source.bins(small).find(size);
  // Small blocks keep to their stream's pages. For a large one, the closer fit leaves less to stitch later.
  if (!range || !small) {
    Range* clean = space_.clean.bins(small).find(size);
    if (clean && (!range || clean->size < range->size)) range = clean;
  }
  if (!range && small) {
    Range* page = page_at_hand(source);
    if (!page) page = page_at_hand(space_.clean);
    if (page) return space_.open_small_page(page, size);
  }
  return range ? space_.take(range, size) : nullptr;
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
                                   const std::function<size_t()>& room) {
  bool small = size <= kLargestSmall;
  size_t wanted = in_use + size;
  Need need{.size = small ? kPageSize : size,
            .for_small_blocks = small,
            .lane = source,
            .room = 0,
            .lean_size = wanted > high_water_ ? wanted + wanted / kSlackDivisor : 0,
            .bytes_requested = bytes_requested_};
  Range* range = supply.reuse(need);
  if (!range && room) {
    need.room = room();
    range = supply.obtain(need);
  }
  if (range) high_water_ = std::max(high_water_, wanted);
  return range && small ? space_.open_small_page(range, size) : range;
}

}  // namespace vrampool::core
