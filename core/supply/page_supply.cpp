#include "supply/page_supply.hpp"

#include <algorithm>

#include "supply/scraps.hpp"

namespace vrampool::core {
namespace {

// A search may take a fraction of the time that it saves: a hole costs some 50 ns, and a page 30 us.
Reach reach_of(const Need& need) {
  return {need.zone, need.size, Reach::kFew * (1 + need.size / (2 * kPageSize)), kFine};
}

// Up to this size, the pool is lean enough to grow rather than stitch or remake.
size_t lean_size(const Need& need) { return need.high_water + need.high_water / 128; }

// A little growth with no more in use than before comes from scraps.
bool is_for_scraps(const Need& need, size_t reserved) {
  return !need.is_peak && reserved <= need.high_water + need.high_water / 32;
}

}  // namespace

Range* PageSupply::reuse(const Need& need) { return reuse(need, reach_of(need)); }

Range* PageSupply::reuse(const Need& need, Reach reach) {
  return space_.search(need.lane, reach, [&](const Holes& holes) {
    Range* range = space_.carve_best(holes, need.size, need.for_small_blocks);
    return range || need.for_small_blocks ? range : aliases_.reuse(holes, need.size);
  });
}

Range* PageSupply::obtain(const Need& need) {
  if (need.means.adds_blank_pages) return obtain_on_blank_pages(need);
  Reach reach = reach_of(need);
  bool could_remake = need.zone == kFine && has_coarse_memory(need.lane);
  // What reserve() took is to serve with no driver call, and might be lost to a neighbour if it were remade.
  size_t floor = need.means.floor;
  if (could_remake && floor > 0 && reserved() < floor + need.size + need.sizes.largest_page()) {
    could_remake = false;
    reach.coarsest = kCoarse;
    if (Range* range = reuse(need, reach)) return range;
  }
  size_t shortfall = could_remake ? shortfall_of(need, space_.holes(need.lane, reach)) : 0;
  if (shortfall > 0 && (shortfall > need.room || reserved() + shortfall > lean_size(need))) {
    // Pages that are not remade serve as they are, but not for small blocks, which live longest.
    if ((need.may_borrow || !remake(need, shortfall)) && !need.for_small_blocks) reach.coarsest = kCoarse;
    if (Range* range = reuse(need, reach)) return range;
  }
  if (Range* range = obtain(need, reach)) return range;

  // The card is full, or the limit is reached. Anything is better than a wait.
  if (could_remake && remake(need, need.size))
    if (Range* range = reuse(need)) return range;
  reach = {kCoarse, need.size, Reach::kAll};
  Range* range = reuse(need, reach);
  return range ? range : obtain(need, reach);
}

Range* PageSupply::obtain(const Need& need, Reach reach) {
  Holes holes = space_.holes(need.lane, reach);
  size_t shortfall = shortfall_of(need, holes);
  if (shortfall > 0 && std::exchange(reach.finest, kSpare) != kSpare) {
    Range* range = reuse(need, reach);
    return range ? range : obtain(need, reach);
  }
  if (need.for_small_blocks) {
    std::vector<Pages::Growth> page;
    fits([&] { page = pages_.plan_anywhere(kPageSize, kFine); });
    return page.empty() ? nullptr : grow_in_place(need, page[0]);
  }
  if (auto plain = plan(need, holes)) {
    size_t waste = plain->size - std::min(plain->size, shortfall);
    bool is_lean = waste == 0 || (need.is_peak && reserved() + plain->size <= lean_size(need));
    if (is_lean || need.budget.is_overdrawn(reserved(), pages_.capacity(), waste) || aliases_.is_clogged())
      if (Range* range = grow_in_place(need, *plain)) {
        if (!is_lean) need.budget.note_waste(waste);
        return range;
      }
  }
  // It then waits, as a library's own allocator would have done long before.
  if (aliases_.is_clogged() && !need.means.is_last_try) {
    need.means.settle();
    if (aliases_.is_clogged()) return nullptr;
  }
  return stitch(need, reach, shortfall);
}

// As few as will do, since each takes the place of another on the card.
Range* PageSupply::obtain_on_blank_pages(const Need& need) {
  Reach reach{kCoarse, need.size, Reach::kAll};
  Holes holes = space_.holes(need.lane, reach);
  size_t shortfall = shortfall_of(need, holes);
  if (shortfall > need.room) return nullptr;
  Cut cut = cut_for(need);
  shortfall = cut.round(shortfall, need.room);
  std::optional<Pages::Growth> plain = need.for_small_blocks ? std::nullopt : plan(need, holes);
  if (plain) plain->size = cut.round(plain->size, plain->gap->size);
  Range* range = nullptr;
  bool has_fit = fits([&] {
    pages_.grow(
        plain && plain->size <= shortfall ? std::vector{*plain} : pages_.plan_anywhere(shortfall, cut.zone()),
        cut, true);
    if ((range = reuse(need, reach))) return;
    holes = space_.holes(need.lane, reach);
    if (shortfall_of(need, holes) == 0) range = aliases_.stitch(holes, need.size);
  });
  if (!has_fit) aliases_.note_refusal();
  return range;
}

size_t PageSupply::shortfall_of(const Need& need, const Holes& holes) const {
  if (need.for_small_blocks) return kPageSize;
  return round_up(need.size - std::min(need.size, Scraps(pages_, holes).capacity()), kPageSize);
}

bool PageSupply::has_coarse_memory(Lane& lane) {
  return lane.bins(false, kCoarse).find(kLargestSmall) ||
         space_.clean.bins(false, kCoarse).find(kLargestSmall);
}

// Gives clean pages of the coarse zone back, and grows the fine one by as much. False if it did not.
bool PageSupply::remake(const Need& need, size_t bytes) {
  Reach reach = reach_of(need);
  reach.coarsest = kCoarse;
  auto has_page = [&](const Hole& hole) {
    return hole.first->zone == kCoarse && pages_.covered_by(hole).size > 0;
  };
  if (std::ranges::none_of(space_.holes(need.lane, reach), has_page)) return false;

  size_t freed = give_back(bytes, kCoarse, reach.most);
  if (freed < bytes) {
    bool has_nearly_all = need.lane.bytes / 8 > space_.clean.bytes;
    Epoch now = need.means.settle();
    freed += give_back(bytes - freed, kCoarse, reach.most);
    // A stream that is alone has no use for clean memory: it would only cut its holes in two.
    if (has_nearly_all && need.lane.bytes == 0) space_.move(space_.clean, need.lane, now, now);
  }
  return freed > 0 && grow(freed, freed);
}

std::optional<Pages::Growth> PageSupply::plan(const Need& need, const Holes& holes) {
  auto coarse =
      cut_for(need).zone() == kCoarse ? pages_.plan(need.size, kCoarse, need.lane, holes) : std::nullopt;
  return coarse ? coarse : pages_.plan(need.size, kFine, need.lane, holes);
}

Cut PageSupply::cut_for(const Need& need) const {
  if (need.zone == kFine) return {};
  size_t ceiling = std::min(reserved() + (need.means.adds_blank_pages ? 0 : need.room), pages_.capacity());
  return need.sizes.cut(need.size, reserved(), ceiling, need.means.overflow,
                        need.budget.is_overdrawn(reserved(), pages_.capacity()));
}

Range* PageSupply::grow_in_place(const Need& need, Pages::Growth growth) {
  Range* first = growth.gap;
  while (space_.is_usable(first->before, need.lane)) first = first->before;
  Address start = need.for_small_blocks ? growth.gap->start : first->start;
  Cut cut = growth.gap->zone == kCoarse ? cut_for(need) : Cut{};
  growth.size = cut.round(growth.size, std::min(need.room, growth.gap->size));
  if (!has_room_for(growth.size, need.room)) return nullptr;
  if (!unless_refused(growth.size, fits([&] { pages_.grow({&growth, 1}, cut); }))) return nullptr;
  return space_.carve(first, start, need.size);
}

Range* PageSupply::stitch(const Need& need, Reach reach, size_t shortfall) {
  Cut cut = cut_for(need);
  // Once the pool has its size, new pages must change no other block's place. Else a loop would find other
  // scraps each time round, and never settle.
  Zone zone = !is_for_scraps(need, reserved() + shortfall) ? cut.zone() : need.is_settled ? kSpare : kFine;
  // Only there does the room allow for what the card has free.
  if (zone == kCoarse && cut.is_standard) shortfall = cut.round(shortfall, need.room);
  if (shortfall > 0 && !grow(shortfall, need.room, zone, cut)) return nullptr;
  try {
    Finally charge{[&, before = driver_.calls()] { need.budget.note_calls(driver_.calls() - before); }};
    return space_.search(need.lane, reach, [&](const Holes& holes) {
      Range* range = space_.carve_best(holes, need.size);
      return range || shortfall_of(need, holes) > 0 ? range : aliases_.stitch(holes, need.size);
    });
  } catch (const Error& error) {
    give_back(shortfall, kSpare, reach.most);
    pages_.chores.attempt();
    if (error.status != VRAMPOOL_OUT_OF_MEMORY) throw;
  }
  aliases_.note_refusal();
  auto plain = plan(need, space_.holes(need.lane, reach));
  return plain ? grow_in_place(need, *plain) : nullptr;
}

bool PageSupply::grow(size_t bytes, size_t room, Zone zone, Cut cut) {
  if (!has_room_for(bytes, room)) return false;
  std::vector<Pages::Growth> growths;
  fits([&] { growths = pages_.plan_anywhere(bytes, zone); });
  return !growths.empty() && unless_refused(bytes, fits([&] { pages_.grow(growths, cut); }));
}

// Asking first spares other processes a card that fills up page by page for a request that can't fit.
bool PageSupply::has_room_for(size_t bytes, size_t room) {
  constexpr size_t kWorthAsking = 256 * kMiB;
  if (bytes > room) return false;
  pages_.chores.attempt();
  return bytes < kWorthAsking || unless_refused(bytes, bytes <= driver_.uncounted().memory().obtainable());
}

void PageSupply::shrink(size_t target, size_t floor) {
  size_t before = reserved(), kept = std::max(round_down(target, kPageSize), round_up(floor, kPageSize));
  release_off_card(space_.clean);
  give_back(kept == 0 ? SIZE_MAX : reserved() - std::min(reserved(), kept), kSpare, Reach::kAll);
  pages_.chores.finish();
  // The last page to go may have been a large one.
  if (size_t least = std::min(before, round_up(floor, kPageSize)); reserved() < least)
    grow(least - reserved(), least);
}

size_t PageSupply::give_back(size_t bytes, Zone finest, size_t most_holes) {
  size_t before = reserved();
  release(pages_.highest_clean(bytes, finest, most_holes));
  return before - reserved();
}

void PageSupply::release_off_card(Lane& lane) {
  if (pages_.bytes().off_card() == 0) return;
  Holes runs;
  for (Zone zone = 0; zone < kZones; ++zone)
    lane.bins(false, zone).for_each(kPageSize, [&](Range* range) {
      Span whole = pages_.covered_by({range->start, range->size});
      if (whole.size == 0) return;
      pages_.for_each(whole, [&](Address start, const Page& page) {
        if (page.is_on_card() || (page.handle && &lane != &space_.clean)) return;
        if (runs.empty() || runs.back().end() != start || runs.back().first != range)
          runs.push_back({{start, 0}, range});
        runs.back().size += page.size;
      });
    });
  std::ranges::sort(runs, {}, &Hole::start);
  release(runs);
  pages_.chores.attempt();
}

void PageSupply::release(const Holes& pages) {
  if (pages.empty()) return;
  aliases_.forget(pages);
  pages_.release(pages);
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
  for (Address at = start; at < start + size; at = found.back().start + found.back().size) {
    Address home = aliases_.home_of(at);
    Span page = pages_.page_at(home);
    found.push_back({at - (home - page.start), page.size, pages_.serial_of(page.start, listener)});
  }
  return found;
}

}  // namespace vrampool::core
