#include "supply/page_supply.hpp"

#include <algorithm>

namespace vrampool::core {

Range* PageSupply::reuse(const Need& need) {
  std::vector<Hole> holes = space_.holes(need.lane, need.size);
  if (Range* range = space_.carve_best(holes, need.size, need.for_small_blocks)) return range;
  return need.for_small_blocks ? nullptr : aliases_.reuse(holes, need.size);
}

Range* PageSupply::obtain(const Need& need) {
  if (need.for_small_blocks) return grow(kPageSize, need.room) ? reuse(need) : nullptr;

  size_t needed = pages_for(need.size), at_hand = 0;
  for (const Hole& hole : space_.holes(need.lane, need.size)) at_hand += hole.whole_pages();
  size_t shortfall = needed - std::min(needed, at_hand);
  if (auto plain = pages_.plan(need.size, need.lane)) {
    bool is_better = plain->pages <= shortfall || reserved() + plain->pages * kPageSize <= need.lean_size ||
                     !aliases_.can_afford(needed, need.bytes_requested);
    if (Range* range = is_better ? grow_in_place(need, *plain) : nullptr) return range;
  }
  // Growth with no more in use than before comes from scraps. A little extra spares a loop the next such
  // step.
  constexpr size_t kExtraPages = 3;
  if (shortfall > 0 && need.lean_size == 0 && has_room_for(shortfall + kExtraPages, need.room))
    if (Range* range = stitch(need, shortfall + kExtraPages)) return range;
  return stitch(need, shortfall);
}

Range* PageSupply::grow_in_place(const Need& need, Pages::Growth growth) {
  if (!has_room_for(growth.pages, need.room) || !fits([&] { pages_.grow(growth); })) return nullptr;
  return space_.carve_best(space_.holes(need.lane, need.size), need.size);
}

Range* PageSupply::stitch(const Need& need, size_t shortfall) {
  if (shortfall > 0 && !grow(shortfall * kPageSize, need.room)) return nullptr;
  try {
    std::vector<Hole> holes = space_.holes(need.lane, need.size);
    Range* range = space_.carve_best(holes, need.size);
    return range ? range : aliases_.stitch(holes, need.size);
  } catch (const Error& error) {
    give_back(shortfall);
    pages_.chores.attempt();
    if (error.status != VRAMPOOL_OUT_OF_MEMORY) throw;
  }
  aliases_.note_refusal();
  auto plain = pages_.plan(need.size, need.lane);
  return plain ? grow_in_place(need, *plain) : nullptr;
}

bool PageSupply::grow(size_t bytes, size_t room) {
  size_t pages = pages_for(bytes);
  return has_room_for(pages, room) && fits([&] { pages_.grow_anywhere(pages); });
}

// Asking first spares other processes a card that fills up page by page for a request that can't fit.
bool PageSupply::has_room_for(size_t pages, size_t room) {
  constexpr size_t kWorthAsking = 64;
  if (pages > room / kPageSize) return false;
  pages_.chores.attempt();
  return pages < kWorthAsking || pages <= driver_.uncounted().memory().obtainable() / kPageSize;
}

void PageSupply::shrink(size_t target, size_t floor) {
  size_t kept = std::max(target / kPageSize, pages_for(floor));
  give_back(pages_.count() - std::min(kept, pages_.count()));
  pages_.chores.finish();
}

void PageSupply::give_back(size_t pages) {
  if (pages == 0) return;
  pages_.chores.prepare(2 * pages + aliases_.most_chores());
  std::vector<bool> withdrawn = pages_.withdraw(pages);
  aliases_.forget(withdrawn);
  pages_.release(withdrawn);
}

void PageSupply::tidy(Epoch finished, Epoch now, bool graphs_hold_memory) {
  if (!graphs_hold_memory) aliases_.release_holds(now);
  aliases_.evict(finished);
  pages_.chores.attempt();
}

void PageSupply::open_to(int device) {
  if (!pages_.add_reader(device)) return;
  try {
    pages_.chores.finish();
    pages_.reopen();
    aliases_.reopen();
  } catch (...) {
    pages_.remove_last_reader();
    throw;
  }
}

std::vector<PageRef> PageSupply::pages_under(Address start, size_t size, PageListener listener) {
  std::vector<PageRef> found;
  for (Address page = round_down(start, kPageSize); page < start + size; page += kPageSize) {
    Slot slot = pages_.is_home(page) ? pages_.slot_of(page) : aliases_.slot_at(page);
    found.push_back({page, kPageSize, pages_.serial_of(slot, listener)});
  }
  return found;
}

}  // namespace vrampool::core
