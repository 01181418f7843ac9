#include "supply/slab_supply.hpp"

#include <algorithm>

namespace vrampool::core {

Range* SlabSupply::obtain(const Need& need) {
  // Middling blocks share a slab, which grows with the pool so that driver calls stay few.
  size_t roomy = std::clamp(reserved_ / 16, kPageSize, 64 * kMiB);
  if ((roomy > need.size && grow(roomy, need.room)) || grow(need.size, need.room)) return reuse(need);

  // Each free slab is too small, or it would have served. Together they may make room for a larger one.
  size_t before = reserved_, spare = freeable_with_wait(0);
  if (spare == 0 || need.size - std::min(need.size, spare) > need.room) return nullptr;
  if (kind_ == Kind::device && need.size > spare + driver_.uncounted().memory().obtainable()) return nullptr;
  shrink(0, 0);
  // As much as went back, if that is more, so that what reserve() took stays.
  size_t freed = before - reserved_, room = need.room + freed;
  if (grow(std::max(need.size, freed), room) || grow(need.size, room)) return reuse(need);
  if (freed > 0) grow(freed, room);
  return nullptr;
}

bool SlabSupply::grow(size_t bytes, size_t room) {
  size_t size = round_up(bytes, kGranule);
  if (size > room) return false;
  space_.store.prepare(1);
  Address start = 0;
  if (!unless_refused(size, fits([&] { start = driver_->allocate_slab(kind_, size); }))) return false;
  adopt({start, size});
  return true;
}

void SlabSupply::adopt(Span slab) {
  space_.give(space_.store.make(slab.start, slab.size), space_.clean, 0);
  reserved_ += slab.size;
}

// Largest first.
std::vector<Range*> SlabSupply::free_slabs() {
  std::vector<Range*> found;
  space_.clean.bins(false).for_each(0, [&](Range* range) {
    if (!range->before && !range->after) found.push_back(range);
  });
  std::ranges::stable_sort(found, std::greater(), &Range::size);
  return found;
}

size_t SlabSupply::freeable_with_wait(size_t floor) {
  size_t bytes = 0;
  for (const Range* slab : free_slabs())
    if (reserved_ - bytes - slab->size >= floor) bytes += slab->size;
  return bytes;
}

// Freeing a slab synchronises the device, which would invalidate a capture.
void SlabSupply::shrink(size_t target, size_t floor) {
  captures_.unless_open([&] {
    for (Range* slab : free_slabs()) {
      if (reserved_ <= target) break;
      if (reserved_ - slab->size < floor) continue;
      chores_.free_slab(kind_, slab->start, slab->size);
      reserved_ -= slab->size;
      space_.unlist(slab);
      space_.store.recycle(slab);
    }
    chores_.finish();
  });
}

}  // namespace vrampool::core
