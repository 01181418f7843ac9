#include "supply/views.hpp"

#include <algorithm>
#include <utility>

namespace vrampool::core {

void Views::index(const std::vector<Hole>& holes) {
  hole_at_.clear();
  for (const Hole& hole : holes) {
    if (hole.whole_pages() == 0) continue;
    hole_at_.resize(pages_.slot_of(hole.first_page()));
    hole_at_.insert(hole_at_.end(), hole.whole_pages(), hole.first);
  }
}

// The stretch that has existed longest wins: then a program that repeats itself meets the same ones again.
Range* Views::reuse(const std::vector<Hole>& holes, size_t size) {
  index(holes);
  size_t needed = pages_for(size), best_first = 0;
  View* best = nullptr;
  uint64_t oldest = UINT64_MAX;
  for (View& view : views_) {
    if (view.mappings.front().stitch > oldest) break;
    std::optional<size_t> first = first_free_stretch(view, needed);
    if (!first || view.mappings[*first + needed - 1].stitch >= oldest) continue;
    best = &view;
    best_first = *first;
    oldest = view.mappings[*first + needed - 1].stitch;
  }
  return best ? assemble(*best, best_first, size) : nullptr;
}

// Checks each stretch from its end, so that one taken page skips a whole stretch.
std::optional<size_t> Views::first_free_stretch(const View& view, size_t pages) const {
  for (size_t first = 0, known_free = 0; first + pages <= view.slots.size();) {
    size_t end = first + pages, at = end;
    while (at > known_free && is_free(view.slots[at - 1])) --at;
    if (at == known_free) {
      // A block must never have one page twice.
      at = std::ranges::max(std::span(view.mappings).subspan(first, pages), {}, &Mapping::after_twin)
               .after_twin;
      if (at <= first) return first;
    }
    first = at;
    known_free = end;
  }
  return std::nullopt;
}

// How many of the view's last pages are free and distinct.
size_t Views::free_tail(const View& view, size_t most) const {
  size_t at = view.slots.size(), least = at - std::min(at, most);
  while (at > least && is_free(view.slots[at - 1])) least = std::max(least, view.mappings[--at].after_twin);
  return view.slots.size() - at;
}

// Extending a view whose last pages are free maps fewer pages than making a new one.
Range* Views::stitch(const std::vector<Hole>& holes, size_t size) {
  pages_.chores.finish();
  pages_.chores.prepare(2);  // to undo the mappings and the view
  index(holes);
  size_t needed = pages_for(size), kept = 0;
  Place view = views_.end();
  for (Place other = views_.begin(); other != views_.end(); ++other) {
    size_t tail = free_tail(*other, needed - 1);
    if (tail <= kept || other->slots.size() + needed - tail > other->capacity) continue;
    view = other;
    kept = tail;
  }
  if (kept == 0) view = add_view(needed * kRoomToExtend);
  try {
    extend(*view, pick_pages(holes, needed - kept, std::span(view->slots).last(kept)));
  } catch (...) {
    if (kept == 0) unmap(view, [](Slot) { return true; });
    pages_.chores.attempt();
    throw;
  }
  return assemble(*view, view->slots.size() - needed, size);
}

// From the largest holes, with the largest last: it is the likeliest to be free when the view is extended.
std::vector<Slot> Views::pick_pages(const std::vector<Hole>& holes, size_t count,
                                    std::span<const Slot> taken) const {
  std::vector<bool> is_taken(hole_at_.size());
  for (Slot slot : taken) is_taken[slot] = true;
  std::vector<Hole> by_size = holes;
  std::ranges::stable_sort(by_size, std::greater(), &Hole::size);
  std::vector<Slot> picked;
  for (const Hole& hole : by_size)
    for (auto page = static_cast<Slot>(hole.whole_pages()); page-- > 0 && picked.size() < count;)
      if (Slot slot = pages_.slot_of(hole.first_page()) + page; !is_taken[slot]) picked.push_back(slot);
  std::ranges::reverse(picked);
  return picked;
}

auto Views::add_view(size_t capacity) -> Place {
  std::list<View> fresh(1);
  Place view = fresh.begin();
  view->capacity = capacity;
  view->start = driver_.uncounted().reserve_addresses(capacity * kPageSize, kPageSize);
  try {
    by_address_[view->start] = view;
  } catch (...) {
    free_addresses_later(*view);
    throw;
  }
  views_.splice(views_.end(), fresh);
  return view;
}

void Views::extend(View& view, const std::vector<Slot>& slots) {
  size_t known = view.slots.size();
  std::vector<size_t> after_last(hole_at_.size());
  for (size_t at = 0; at < known; ++at)
    if (view.slots[at] < after_last.size()) after_last[view.slots[at]] = at + 1;
  view.slots.reserve(known + slots.size());
  view.mappings.reserve(known + slots.size());

  pages_.map(view.start + known * kPageSize, slots);
  ++stitches_;
  for (Slot slot : slots) {
    view.slots.push_back(slot);
    view.mappings.push_back({stitches_, after_last[slot]});
  }
  cached_pages_ += slots.size();
  spent_ += slots.size();
}

Range* Views::assemble(View& view, size_t first, size_t size) {
  std::span<const Slot> slots = std::span(view.slots).subspan(first, pages_for(size));
  auto starts_part = [&](size_t at) { return at == 0 || slots[at] != slots[at - 1] + 1; };
  size_t parts = 0;
  for (size_t at = 0; at < slots.size(); ++at) parts += starts_part(at);
  space_.store.prepare(2 * parts + 3);

  Range* block = space_.store.make(view.start + first * kPageSize, size);
  block->stitched = true;
  for (size_t at = 0, end; at < slots.size(); at = end) {
    for (end = at + 1; end < slots.size() && !starts_part(end);) ++end;
    size_t bytes = std::min(end * kPageSize, size) - at * kPageSize;
    Range* part = space_.carve(hole_at_[slots[at]], pages_.address_of(slots[at]), bytes);
    part->next = std::exchange(block->previous, part);
  }
  ++view.blocks;
  view.last_use = ++uses_;
  return block;
}

void Views::take_apart(Range* block, Lane& lane, Epoch now) {
  View& view = *std::prev(by_address_.upper_bound(block->start))->second;
  --view.blocks;
  view.last_free = now;
  view.held |= lane.held;
  for (Range* part = block->previous; part;) space_.give(std::exchange(part, part->next), lane, now);
  space_.store.recycle(block);
}

bool Views::can_afford(size_t pages, uint64_t bytes_requested) {
  uint64_t refills = bytes_requested / (kPagesPerRefill * kPageSize);
  spent_ -= std::min<size_t>(spent_, refills - std::exchange(refills_, refills));
  // A long rest lets the pool grow until it hardly needs to stitch, rather than spend each refill for ever.
  size_t budget = kBudgetPerPage * pages_.count();
  is_resting_ = spent_ + pages > (is_resting_ ? budget / 2 : budget);
  return !is_resting_;
}

void Views::free_addresses_later(const View& view) {
  pages_.chores.free_addresses(view.start, view.capacity * kPageSize);
}

template <class Doomed>
void Views::unmap(Place view, Doomed doomed) {
  std::vector<Slot>& slots = view->slots;
  for_each_stretch(
      slots.size(), [&](size_t at) { return slots[at] != kGone && doomed(slots[at]); },
      [&](size_t first, size_t pages) {
        pages_.unmap_later(view->start + first * kPageSize, pages);
        std::ranges::fill(std::span(slots).subspan(first, pages), kGone);
      });
  if (std::ranges::any_of(slots, [](Slot slot) { return slot != kGone; })) return;
  free_addresses_later(*view);
  cached_pages_ -= slots.size();
  by_address_.erase(view->start);
  views_.erase(view);
}

void Views::evict(Epoch finished) {
  pages_.chores.prepare(most_chores());
  std::vector<Place> idle;
  for (Place view = views_.begin(); view != views_.end(); ++view)
    if (view->blocks == 0 && !view->held && view->last_free <= finished) idle.push_back(view);
  std::ranges::sort(idle, {}, [](Place view) { return view->last_use; });
  for (Place view : idle)
    if (is_overfull()) unmap(view, [](Slot) { return true; });
  was_refused_ = false;
}

void Views::release_holds(Epoch now) {
  for (View& view : views_)
    if (std::exchange(view.held, false)) view.last_free = now;
}

// A withdrawn page was clean, so nothing can touch it through a view, even one that has blocks elsewhere.
void Views::forget(const std::vector<bool>& withdrawn) {
  spent_ = 0;  // whoever trims wants a lean pool, and a smaller one could not pay an old debt
  for (Place view = views_.begin(); view != views_.end();)
    unmap(view++, [&](Slot slot) { return withdrawn[slot]; });
}

void Views::reopen() {
  for (const View& view : views_)
    for_each_stretch(
        view.slots.size(), [&](size_t at) { return view.slots[at] != kGone; },
        [&](size_t first, size_t pages) { pages_.open(view.start + first * kPageSize, pages); });
}

}  // namespace vrampool::core
