#include "supply/aliases.hpp"

#include <algorithm>
#include <utility>

namespace vrampool::core {

void Aliases::index(const std::vector<Hole>& holes) {
  hole_at_.clear();
  for (const Hole& hole : holes) {
    if (hole.whole_pages() == 0) continue;
    hole_at_.resize(pages_.slot_of(hole.first_page()));
    hole_at_.insert(hole_at_.end(), hole.whole_pages(), hole.first);
  }
}

// The stretch that has existed longest wins: then a program that repeats itself meets the same ones again.
Range* Aliases::reuse(const std::vector<Hole>& holes, size_t size) {
  index(holes);
  size_t needed = pages_for(size), best_first = 0;
  Alias* best = nullptr;
  uint64_t oldest = UINT64_MAX;
  for (Alias& alias : aliases_) {
    if (alias.mappings.front().stitch > oldest) break;
    std::optional<size_t> first = first_free_stretch(alias, needed);
    if (!first || alias.mappings[*first + needed - 1].stitch >= oldest) continue;
    best = &alias;
    best_first = *first;
    oldest = alias.mappings[*first + needed - 1].stitch;
  }
  return best ? assemble(*best, best_first, size) : nullptr;
}

// Checks each stretch from its end, so that one taken page skips a whole stretch.
std::optional<size_t> Aliases::first_free_stretch(const Alias& alias, size_t pages) const {
  for (size_t first = 0, known_free = 0; first + pages <= alias.slots.size();) {
    size_t end = first + pages, at = end;
    while (at > known_free && is_free(alias.slots[at - 1])) --at;
    if (at == known_free) {
      // A block must never have one page twice.
      at = std::ranges::max(std::span(alias.mappings).subspan(first, pages), {}, &Mapping::after_twin)
               .after_twin;
      if (at <= first) return first;
    }
    first = at;
    known_free = end;
  }
  return std::nullopt;
}

// How many of the alias's last pages are free and distinct.
size_t Aliases::free_tail(const Alias& alias, size_t most) const {
  size_t at = alias.slots.size(), least = at - std::min(at, most);
  while (at > least && is_free(alias.slots[at - 1])) least = std::max(least, alias.mappings[--at].after_twin);
  return alias.slots.size() - at;
}

// Extending an alias whose last pages are free maps fewer pages than making a new one.
Range* Aliases::stitch(const std::vector<Hole>& holes, size_t size) {
  pages_.chores.finish();
  pages_.chores.prepare(2);  // to undo the mappings and the alias
  index(holes);
  size_t needed = pages_for(size), kept = 0;
  Entry alias = aliases_.end();
  for (Entry other = aliases_.begin(); other != aliases_.end(); ++other) {
    size_t tail = free_tail(*other, needed - 1);
    if (tail <= kept || other->slots.size() + needed - tail > other->capacity) continue;
    alias = other;
    kept = tail;
  }
  if (kept == 0) alias = add_alias(needed * kRoomToExtend);
  try {
    extend(*alias, pick_pages(holes, needed - kept, std::span(alias->slots).last(kept)));
  } catch (...) {
    if (kept == 0) unmap(alias, [](Slot) { return true; });
    pages_.chores.attempt();
    throw;
  }
  return assemble(*alias, alias->slots.size() - needed, size);
}

// From the largest holes, with the largest last: it is the likeliest to be free when the alias is extended.
std::vector<Slot> Aliases::pick_pages(const std::vector<Hole>& holes, size_t count,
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

auto Aliases::add_alias(size_t capacity) -> Entry {
  std::list<Alias> fresh(1);
  Entry alias = fresh.begin();
  alias->capacity = capacity;
  alias->start = driver_.uncounted().reserve_addresses(capacity * kPageSize, kPageSize);
  try {
    by_address_[alias->start] = alias;
  } catch (...) {
    free_addresses_later(*alias);
    throw;
  }
  aliases_.splice(aliases_.end(), fresh);
  return alias;
}

void Aliases::extend(Alias& alias, const std::vector<Slot>& slots) {
  size_t known = alias.slots.size();
  std::vector<size_t> after_last(hole_at_.size());
  for (size_t at = 0; at < known; ++at)
    if (alias.slots[at] < after_last.size()) after_last[alias.slots[at]] = at + 1;
  alias.slots.reserve(known + slots.size());
  alias.mappings.reserve(known + slots.size());

  pages_.map(alias.start + known * kPageSize, slots);
  ++stitches_;
  for (Slot slot : slots) {
    alias.slots.push_back(slot);
    alias.mappings.push_back({stitches_, after_last[slot]});
  }
  cached_pages_ += slots.size();
  spent_ += slots.size();
}

Range* Aliases::assemble(Alias& alias, size_t first, size_t size) {
  std::span<const Slot> slots = std::span(alias.slots).subspan(first, pages_for(size));
  auto starts_part = [&](size_t at) { return at == 0 || slots[at] != slots[at - 1] + 1; };
  size_t parts = 0;
  for (size_t at = 0; at < slots.size(); ++at) parts += starts_part(at);
  space_.store.prepare(2 * parts + 3);

  Range* block = space_.store.make(alias.start + first * kPageSize, size);
  block->stitched = true;
  for (size_t at = 0, end; at < slots.size(); at = end) {
    for (end = at + 1; end < slots.size() && !starts_part(end);) ++end;
    size_t bytes = std::min(end * kPageSize, size) - at * kPageSize;
    Range* part = space_.carve(hole_at_[slots[at]], pages_.address_of(slots[at]), bytes);
    part->next = std::exchange(block->previous, part);
  }
  ++alias.blocks;
  alias.last_use = ++uses_;
  return block;
}

void Aliases::take_apart(Range* block, Lane& lane, Epoch now) {
  Alias& alias = *std::prev(by_address_.upper_bound(block->start))->second;
  --alias.blocks;
  alias.last_free = now;
  alias.held |= lane.held;
  for (Range* part = block->previous; part;) space_.give(std::exchange(part, part->next), lane, now);
  space_.store.recycle(block);
}

bool Aliases::can_afford(size_t pages, uint64_t bytes_requested) {
  uint64_t refills = bytes_requested / (kPagesPerRefill * kPageSize);
  spent_ -= std::min<size_t>(spent_, refills - std::exchange(refills_, refills));
  // A long rest lets the pool grow until it hardly needs to stitch, rather than spend each refill for ever.
  size_t budget = kBudgetPerPage * pages_.count();
  is_resting_ = spent_ + pages > (is_resting_ ? budget / 2 : budget);
  return !is_resting_;
}

void Aliases::free_addresses_later(const Alias& alias) {
  pages_.chores.free_addresses(alias.start, alias.capacity * kPageSize);
}

template <class Doomed>
void Aliases::unmap(Entry alias, Doomed doomed) {
  std::vector<Slot>& slots = alias->slots;
  for_each_stretch(
      slots.size(), [&](size_t at) { return slots[at] != kGone && doomed(slots[at]); },
      [&](size_t first, size_t pages) {
        pages_.unmap_later(alias->start + first * kPageSize, pages);
        std::ranges::fill(std::span(slots).subspan(first, pages), kGone);
      });
  if (std::ranges::any_of(slots, [](Slot slot) { return slot != kGone; })) return;
  free_addresses_later(*alias);
  cached_pages_ -= slots.size();
  by_address_.erase(alias->start);
  aliases_.erase(alias);
}

void Aliases::evict(Epoch finished) {
  pages_.chores.prepare(most_chores());
  std::vector<Entry> idle;
  for (Entry alias = aliases_.begin(); alias != aliases_.end(); ++alias)
    if (alias->blocks == 0 && !alias->held && alias->last_free <= finished) idle.push_back(alias);
  std::ranges::sort(idle, {}, [](Entry alias) { return alias->last_use; });
  for (Entry alias : idle)
    if (is_overfull()) unmap(alias, [](Slot) { return true; });
  was_refused_ = false;
}

void Aliases::release_holds(Epoch now) {
  for (Alias& alias : aliases_)
    if (std::exchange(alias.held, false)) alias.last_free = now;
}

// A withdrawn page was clean, so nothing can touch it through an alias, even one that has blocks elsewhere.
void Aliases::forget(const std::vector<bool>& withdrawn) {
  spent_ = 0;  // whoever trims wants a lean pool, and a smaller one could not pay an old debt
  for (Entry alias = aliases_.begin(); alias != aliases_.end();)
    unmap(alias++, [&](Slot slot) { return withdrawn[slot]; });
}

void Aliases::reopen() {
  for (const Alias& alias : aliases_)
    for_each_stretch(
        alias.slots.size(), [&](size_t at) { return alias.slots[at] != kGone; },
        [&](size_t first, size_t pages) { pages_.open(alias.start + first * kPageSize, pages); });
}

}  // namespace vrampool::core
