#include "space/free_space.hpp"

#include <algorithm>

namespace vrampool::core {

const Hole* Holes::around(Address address) const {
  auto next =
      std::upper_bound(begin(), end(), address, [](Address at, auto& hole) { return at < hole.start; });
  return next != begin() && address < next[-1].end() ? &next[-1] : nullptr;
}

Range* FreeSpace::carve(Range* first, Address start, size_t size) {
  store.prepare(2);
  Range* range = first;
  while (range->end() <= start) range = range->after;
  unlist(range);
  if (range->start < start) {
    Range* lower = range;
    range = store.split(lower, start);
    list(lower);
  }
  if (range->size > size) list(store.split(range, start + size));
  while (range->size < size) {
    if (range->after->lane != &clean) range->lane = range->after->lane;
    take(range->after, std::min(range->after->size, size - range->size));
    store.swallow_next(range);
  }
  return range;
}

void FreeSpace::move(Lane& from, Lane& to, Epoch up_to, Epoch restamp) {
  if (from.bytes == 0) return;
  std::vector<Range*> due;
  for (const Bins& bins : from.by_class)
    bins.for_each(0, [&](Range* range) {
      if (range->freed_in <= up_to) due.push_back(range);
    });
  for (Range* range : due) {
    unlist(range);
    give(range, to, std::max(range->freed_in, restamp));
  }
}

Holes FreeSpace::holes(Lane& lane, Reach reach) {
  Holes found;
  // A hole is noted once, from the first of its largest ranges.
  auto add = [&](Range* largest) {
    Range *first = largest, *last = largest;
    for (; is_usable(first->before, lane); first = first->before)
      if (first->before->size >= largest->size) return;
    for (; is_usable(last->after, lane); last = last->after)
      if (last->after->size > largest->size) return;
    found.push_back({{first->start, last->end() - first->start}, first});
  };
  size_t least = std::min(reach.wanted, kPageSize) / 2;
  for (Zone zone = reach.finest; zone <= reach.coarsest; ++zone) {
    found.is_complete &= clean.bins(false, zone).for_largest(least, reach.most, add);
    if (&lane != &clean) found.is_complete &= lane.bins(false, zone).for_largest(least, reach.most, add);
  }
  std::sort(found.begin(), found.end(), [](auto& one, auto& other) { return one.start < other.start; });
  return found;
}

// The coarse zone comes first, which leaves the fine one to the blocks that can use nothing else.
Range* FreeSpace::carve_best(const Holes& holes, size_t size, bool page_aligned) {
  auto start_in = [&](const Hole& hole) {
    return page_aligned ? round_up(hole.start, kPageSize) : hole.start;
  };
  const Hole* best = nullptr;
  for (const Hole& hole : holes)
    if (start_in(hole) + size <= hole.end() &&
        (!best || hole.first->zone > best->first->zone || hole.size < best->size))
      best = &hole;
  return best ? carve(best->first, start_in(*best), size) : nullptr;
}

Range* FreeSpace::open_small_page(Range* page, size_t first_block) {
  try {
    store.prepare(2);
    small_pages_[page->start] = page;
  } catch (...) {
    give(page, *page->lane, page->freed_in);
    throw;
  }
  Range* range = store.make(page->start, page->size);
  range->small = true;
  range->lane = page->lane;
  range->freed_in = page->freed_in;
  list(store.split(range, range->start + first_block));
  return range;
}

void FreeSpace::close_small_page(Range* whole) {
  give(small_pages_.extract(whole->start).mapped(), *whole->lane, whole->freed_in);
  store.recycle(whole);
}

}  // namespace vrampool::core
