#include "space/free_space.hpp"

#include <algorithm>

namespace vrampool::core {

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

std::vector<Hole> FreeSpace::holes(Lane& lane, size_t wanted) {
  std::vector<Hole> found;
  auto add = [&](Range* first) {
    if (is_usable(first->before, lane)) return;
    Hole hole{first, first->start, 0};
    for (Range* range = first; is_usable(range, lane); range = range->after) hole.size += range->size;
    if (hole.size >= wanted || hole.whole_pages() > 0) found.push_back(hole);
  };
  clean.bins(false).for_each(0, add);
  if (&lane != &clean) lane.bins(false).for_each(0, add);
  std::ranges::sort(found, [](const Hole& one, const Hole& other) { return one.start < other.start; });
  return found;
}

Range* FreeSpace::carve_best(const std::vector<Hole>& holes, size_t size, bool page_aligned) {
  const Hole* best = nullptr;
  for (const Hole& hole : holes) {
    size_t room = page_aligned ? hole.whole_pages() * kPageSize : hole.size;
    if (room >= size && (!best || hole.size < best->size)) best = &hole;
  }
  return best ? carve(best->first, page_aligned ? best->first_page() : best->start, size) : nullptr;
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
