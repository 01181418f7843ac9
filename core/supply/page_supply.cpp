#include "supply/page_supply.hpp"

#include <algorithm>

#include "supply/scraps.hpp"

namespace vrampool::core {
namespace {

// Aliases can't be dropped before the work on every stream has finished. Once they map so many times the
// pool, it grows rather than stitches. At the second bound it waits too, as a library's own allocator would
// have done long before.
constexpr size_t kClogged = 12, kChoked = 32;

// A search may take a fraction of the time that it saves: a hole costs some 50 ns, and a page 30 us.
Reach reach_of(const Need& need) {
  return {need.zone, need.size, Reach::kFew * (1 + need.size / (2 * kPageSize))};
}

// Up to this size, the pool is lean enough to grow rather than stitch or remake.
size_t lean_size(const Need& need) { return need.high_water + need.high_water / 100; }

// A little growth with no more in use than before comes from scraps. It goes to the finest zone, which large
// blocks use last: then it hardly changes their places, and a program that repeats itself settles.
bool is_for_scraps(const Need& need, size_t shortfall, size_t reserved) {
  return !need.is_peak && shortfall <= reserved / 50;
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
  bool has_coarser = has_coarser_memory(need);
  // What reserve() took is to serve with no driver call, and might be lost to a neighbour if it were remade.
  size_t floor = need.means.floor;
  if (has_coarser && floor > 0 && reserved() < floor + need.size + need.sizes.largest_page()) {
    has_coarser = false;
    reach.coarsest = kCoarsestZone;
    if (Range* range = reuse(need, reach)) return range;
  }
  size_t shortfall = has_coarser ? shortfall_of(need, space_.holes(need.lane, reach)) : 0;
  if (shortfall > 0 && !may_grow_beside(need, shortfall)) {
    // Pages that can't be remade serve as they are, but not for small blocks, which live longest.
    if (!remake(need, shortfall) && !need.for_small_blocks) reach.coarsest = kCoarsestZone;
    if (Range* range = reuse(need, reach)) return range;
  }
  if (Range* range = obtain(need, reach)) return range;

  // The card is full, or the limit is reached. Anything is better than a wait.
  if (has_coarser && remake(need, need.size))
    if (Range* range = reuse(need)) return range;
  reach = {kCoarsestZone, need.size, Reach::kAll};
  Range* range = reuse(need, reach);
  return range ? range : obtain(need, reach);
}

Range* PageSupply::obtain(const Need& need, Reach reach) {
  if (need.for_small_blocks) {
    std::vector<Pages::Growth> page;
    fits([&] { page = pages_.plan_anywhere(kPageSize, 0); });
    return page.empty() ? nullptr : grow_in_place(need, page[0]);
  }
  Holes holes = space_.holes(need.lane, reach);
  size_t shortfall = shortfall_of(need, holes);
  budget_.update(need.bytes_requested, reserved());
  if (auto plain = plan(need, holes)) {
    size_t excess = plain->size - std::min(plain->size, shortfall);
    bool is_lean = (need.is_peak && reserved() + plain->size <= lean_size(need)) ||
                   (excess == 0 && (plain->gap->zone == 0 || !is_for_scraps(need, shortfall, reserved())));
    if (is_lean || budget_.prefers_growing(excess) || aliases_.exceeds(kClogged))
      if (Range* range = grow_in_place(need, *plain)) {
        if (!is_lean) budget_.note_growth(excess);
        return range;
      }
  }
  if (aliases_.exceeds(kChoked) && !need.means.is_last_try) {
    need.means.settle();
    if (aliases_.exceeds(kChoked)) return nullptr;
  }
  // A little extra spares a loop the next such step.
  constexpr size_t kExtra = 3 * kPageSize;
  if (shortfall > 0 && !need.is_peak && has_room_for(shortfall + kExtra, need.room))
    if (Range* range = stitch(need, reach, shortfall + kExtra)) return range;
  return stitch(need, reach, shortfall);
}

// As few as will do, since each takes the place of another on the card.
Range* PageSupply::obtain_on_blank_pages(const Need& need) {
  Reach reach{kCoarsestZone, need.size, Reach::kAll};
  Holes holes = space_.holes(need.lane, reach);
  size_t shortfall = shortfall_of(need, holes);
  if (shortfall > need.room) return nullptr;
  Zone zone = need.for_small_blocks ? 0 : growth_zone(need);
  Cut cut = cut_for(need, zone);
  if (size_t whole = round_up(shortfall, cut.largest); whole <= need.room) shortfall = whole;
  std::optional<Pages::Growth> plain = need.for_small_blocks ? std::nullopt : plan(need, holes);
  if (plain) plain->size = std::min(round_up(plain->size, cut.largest), plain->gap->size);
  Range* range = nullptr;
  bool has_fit = fits([&] {
    pages_.grow(
        plain && plain->size <= shortfall ? std::vector{*plain} : pages_.plan_anywhere(shortfall, zone), cut,
        true);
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

bool PageSupply::has_coarser_memory(const Need& need) {
  for (Zone zone = need.zone + 1; zone < kZones; ++zone)
    for (Lane* lane : {&need.lane, &space_.clean})
      if (lane->bins(false, zone).find(kLargestSmall)) return true;
  return false;
}

// Beyond a lean size, only by a few pages in all: enough that a few survivors pin no large page, and that a
// loop does not remake one each time round.
bool PageSupply::may_grow_beside(const Need& need, size_t bytes) {
  if (bytes > need.room) return false;
  if (reserved() + bytes <= lean_size(need)) return true;
  if (grown_beside_ + bytes > 4 * kPageSize + reserved() / 512) return false;
  grown_beside_ += bytes;
  return true;
}

// Gives clean pages of coarser zones back, and grows the block's own zone by as much. False if it did not.
bool PageSupply::remake(const Need& need, size_t bytes) {
  Reach reach = reach_of(need);
  reach.coarsest = kCoarsestZone;
  auto has_page = [&](const Hole& hole) {
    return hole.first->zone > need.zone && pages_.covered_by(hole).size > 0;
  };
  if (std::ranges::none_of(space_.holes(need.lane, reach), has_page)) return false;

  Cut cut = cut_for(need, need.zone);
  size_t page = std::min(cut.largest, cut.is_standard ? std::bit_floor(round_up(need.size, kPageSize))
                                                      : round_up(need.size, kPageSize));
  size_t freed = give_back(bytes, need.zone + 1, reach.most);
  if (freed < bytes) {
    bool has_nearly_all = need.lane.bytes / 8 > space_.clean.bytes;
    Epoch now = need.means.settle();
    freed += give_back(bytes - freed, need.zone + 1, reach.most);
    // A stream that is alone has no use for clean memory: it would only cut its holes in two.
    if (has_nearly_all && need.lane.bytes == 0) space_.move(space_.clean, need.lane, now, now);
  }
  return freed > 0 && grow(freed, freed, need.zone, {page, false, cut.is_standard});
}

std::optional<Pages::Growth> PageSupply::plan(const Need& need, const Holes& holes) {
  std::optional<Pages::Growth> best;
  for (Zone zone = growth_zone(need); zone > 0; --zone) {
    auto growth = pages_.plan(need.size, zone, need.lane, holes);
    if (growth && (!best || growth->size < best->size)) best = growth;
  }
  return best ? best : pages_.plan(need.size, 0, need.lane, holes);
}

Cut PageSupply::cut_for(const Need& need, Zone zone) const {
  size_t ceiling = std::min(reserved() + (need.means.adds_blank_pages ? 0 : need.room), pages_.capacity());
  // Such pages waste more, so the overflow must have room for that.
  Cut standard = need.sizes.standard_cut(zone, need.size, reserved(), ceiling);
  return need.means.overflow >= 32 * standard.largest ? standard
                                                      : need.sizes.cut(zone, need.size, reserved(), ceiling);
}

// Pages go where the most blocks may use them.
Zone PageSupply::growth_zone(const Need& need) const {
  return need.sizes.zone_of(cut_for(need, need.zone).largest);
}

Range* PageSupply::grow_in_place(const Need& need, Pages::Growth growth) {
  Range* first = growth.gap;
  while (space_.is_usable(first->before, need.lane)) first = first->before;
  Address start = need.for_small_blocks ? growth.gap->start : first->start;
  Cut cut = cut_for(need, growth.gap->zone);
  size_t rounded = round_up(growth.size, need.sizes.step(cut, reserved()));
  if (rounded <= std::min(need.room, growth.gap->size)) growth.size = rounded;
  if (!has_room_for(growth.size, need.room)) return nullptr;
  if (!unless_refused(growth.size, fits([&] { pages_.grow({&growth, 1}, cut); }))) return nullptr;
  return space_.carve(first, start, need.size);
}

Range* PageSupply::stitch(const Need& need, Reach reach, size_t shortfall) {
  Zone zone = std::min(growth_zone(need), std::max<Zone>(1, need.sizes.zone_for(shortfall)));
  if (is_for_scraps(need, shortfall, reserved())) zone = 0;
  Cut cut = cut_for(need, zone);
  cut.ends_small = false;
  if (size_t whole = round_up(shortfall, cut.largest); cut.is_standard && whole <= need.room)
    shortfall = whole;
  if (shortfall > 0 && !grow(shortfall, need.room, zone, cut)) return nullptr;
  try {
    return space_.search(need.lane, reach, [&](const Holes& holes) {
      Range* range = space_.carve_best(holes, need.size);
      return range || shortfall_of(need, holes) > 0 ? range : aliases_.stitch(holes, need.size);
    });
  } catch (const Error& error) {
    give_back(shortfall, 0, reach.most);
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
  if (give_back(kept == 0 ? SIZE_MAX : reserved() - std::min(reserved(), kept), 0, Reach::kAll) > 0) {
    budget_.forgive();
    grown_beside_ = 0;
  }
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
