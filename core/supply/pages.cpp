#include "supply/pages.hpp"

#include <algorithm>
#include <ranges>

namespace vrampool::core {

// The fine zone can serve every block, so it alone has addresses for the whole card on any machine.
Pages::Pages(CountedDriver& driver, FreeSpace& space, int device)
    : chores(driver), driver_(driver), space_(space), readers_{device} {
  size_t size = driver.uncounted().plan_pages(device, kPageSize).addresses;
  capacity_ = std::min(size, round_up(driver.uncounted().total_memory(device), kPageSize));
  size_t spare = round_down((size - capacity_) / 8, kPageSize);
  std::array<size_t, kZones> sizes{spare, capacity_, size - capacity_ - spare};
  space.store.prepare(kZones);
  homes_.reserve(1);
  Address start =
      homes_.emplace_back(Span{driver.uncounted().reserve_addresses(size, kPageSize), size}).start;
  for (Zone zone = 0; zone < kZones; start += sizes[zone++]) {
    if (sizes[zone] == 0) continue;
    Range* gap = space.store.make(start, sizes[zone]);
    gap->zone = zone;
    space.give(gap, unmapped_, 0);
  }
}

bool Pages::is_home(Address address) const {
  return std::ranges::any_of(homes_, [&](Span home) { return address - home.start < home.size; });
}

Span Pages::page_at(Address address) const {
  auto page = std::prev(pages_.upper_bound(address));
  return {page->first, page->second.size};
}

Span Pages::covered_by(Span bytes) const {
  Span first = page_at(bytes.start), last = page_at(bytes.end() - 1);
  Address start = first.start == bytes.start ? first.start : first.end();
  Address end = last.end() == bytes.end() ? last.end() : last.start;
  return {start, end - std::min(start, end)};
}

Span Pages::touched_by(Span bytes) const {
  Address start = page_at(bytes.start).start;
  return {start, page_at(bytes.end() - 1).end() - start};
}

uint64_t Pages::serial_of(Address page, PageListener listener) {
  listener_ = listener;
  uint64_t& serial = pages_.at(page).serial;
  return serial ? serial : serial = ++last_serial_;
}

std::optional<Pages::Growth> Pages::plan(size_t size, Zone zone, Lane& lane, const Holes& holes) {
  std::optional<Growth> best;
  auto consider = [&](Range* gap) {
    if (!gap || gap->state != Range::State::free || gap->lane != &unmapped_ || gap->zone != zone) return;
    size_t at_hand = 0;
    for (Range* range = gap->before; space_.is_usable(range, lane); range = range->before)
      at_hand += range->size;
    size_t missing = round_up(size - std::min(at_hand, size - 1), kPageSize);
    if (missing <= gap->size &&
        (!best || std::pair(missing, gap->start) < std::pair(best->size, best->gap->start)))
      best = {gap, missing};
  };
  consider(gaps(zone).find(round_up(size, kPageSize)));
  gaps(zone).for_largest(0, Reach::kFew, consider);
  for (const Hole& hole : holes) {
    Range* next = hole.first;
    while (space_.is_usable(next, lane)) next = next->after;
    consider(next);
  }
  return best;
}

std::vector<Pages::Growth> Pages::plan_anywhere(size_t size, Zone zone) {
  std::vector<Growth> growths;
  size_t wanted = size;
  auto fill = [&](Range* gap) {
    if (size == 0) return;
    growths.push_back({gap, std::min(size, gap->size)});
    size -= growths.back().size;
  };
  // Every gap has room for a page.
  gaps(zone).for_largest(0, size / kPageSize, fill);
  if (zone != kFine) gaps(kFine).for_largest(0, size / kPageSize, fill);
  if (size == 0) return growths;
  // Pages that are off the card take up addresses too.
  if (bytes_.off_card() == 0 && wanted <= capacity_ - bytes_.on_card) return {};
  add_addresses(std::max(2 * wanted, bytes_.off_card()));
  return plan_anywhere(wanted, zone);
}

void Pages::add_addresses(size_t size) {
  space_.store.prepare(1);
  homes_.reserve(homes_.size() + 1);
  // The page to spare keeps runs of pages from joining across two reservations.
  homes_.push_back({driver_.uncounted().reserve_addresses(size + kPageSize, kPageSize), size});
  space_.give(space_.store.make(homes_.back().start, size), unmapped_, 0);
}

void Pages::grow(std::span<const Growth> growths, Cut cut, bool are_blank) {
  space_.store.prepare(growths.size());
  Table fresh;
  std::vector<Image> places;
  for (auto [gap, size] : growths) {
    places.push_back({gap->start, {gap->start, size}});
    size_t largest = gap->zone == kCoarse ? cut.largest : kPageSize;
    while (size > 0) {
      // Else of nearly one size, since the largest decide what a block pins.
      size_t page = cut.is_standard ? std::min(largest, size & -size)
                                    : round_down(size / (round_up(size, largest) / largest), kPageSize);
      fresh[gap->start + (size -= page)] = {.size = page, .is_asleep = are_blank};
    }
  }
  if (!are_blank) map_all(fresh, places);
  for (const auto& [start, page] : fresh) count(page, 1);
  pages_.merge(fresh);
  for (auto [gap, size] : growths) space_.give(space_.take(gap, size), space_.clean, 0);
}

// Makes a page of the card for each that has no store. All or none.
void Pages::map_all(Table& fresh, std::span<const Image> places) {
  chores.finish();
  chores.prepare(fresh.size() + places.size() + 1);
  size_t mapped = 0;
  try {
    for (auto& [start, page] : fresh)
      page.handle = page.store ? page.store->handle.value() : driver_->create_page(readers_[0], page.size);
    for (; mapped < places.size(); ++mapped) map(fresh, places[mapped].start, {&places[mapped].home, 1});
  } catch (...) {
    for (const Image& place : places.first(mapped)) chores.unmap(place.start, place.home.size);
    for (auto& [start, page] : fresh)
      if (page.is_on_card()) chores.release_page(*page.handle);
    chores.attempt();
    throw;
  }
}

Holes Pages::highest_clean(size_t bytes, Zone finest, size_t most_holes) const {
  Holes holes = space_.holes(space_.clean, {kCoarse, kPageSize, most_holes}), chosen;
  for (auto hole = holes.rbegin(); bytes > 0 && hole != holes.rend() && hole->first->zone >= finest; ++hole) {
    Span whole = covered_by(*hole);
    if (whole.size == 0) continue;
    Span taken = whole.size > bytes ? touched_by({whole.end() - bytes, bytes}) : whole;
    chosen.push_back({taken, hole->first});
    bytes -= std::min(bytes, taken.size);
  }
  std::ranges::reverse(chosen);
  return chosen;
}

void Pages::release(const Holes& pages) {
  space_.store.prepare(2 * pages.size() + 2);
  size_t calls = 0;
  for (const Hole& run : pages) calls += 2 * run.size / kPageSize;
  chores.prepare(calls);
  // The highest first, since a range keeps only what lies below a cut.
  for (const Hole& run : pages | std::views::reverse) {
    space_.give(space_.carve(run.first, run.start, run.size), unmapped_, 0);
    for_each_mapped(run, [&](Span mapped) { chores.unmap(mapped.start, mapped.size); });
    for (auto page = pages_.find(run.start); page != pages_.end() && page->first < run.end();
         page = pages_.erase(page))
      give_up(page->second);
  }
}

// Takes it out of the counts. Whatever takes its place is another page to other processes.
void Pages::give_up(Page& page) {
  count(page, -1);
  if (page.is_on_card()) chores.release_page(*page.handle);
  if (uint64_t serial = std::exchange(page.serial, 0); serial && listener_) listener_(readers_[0], serial);
}

void Pages::count(const Page& page, int sign) {
  size_t step = page.size * static_cast<size_t>(sign);
  (page.is_on_card() ? bytes_.on_card : page.is_asleep ? bytes_.asleep : bytes_.overflow) += step;
  if (!page.handle) bytes_.unmapped += step;
  if (page.is_stored()) bytes_.stored += step;
}

void Pages::vacate(std::span<const Change> changes, const FindImages& images_of) {
  std::vector<Span> runs;
  for (const Change& change : changes)
    if (pages_.at(change.page.start).handle) add_to_runs(runs, change.page);
  std::vector<Image> images = images_of(runs);
  chores.prepare(images.size() + runs.size() + changes.size());
  for (const Image& image : images) chores.unmap(image.start, image.home.size);
  for (Span run : runs) chores.unmap(run.start, run.size);
  for (const Change& change : changes) {
    Page& page = pages_.at(change.page.start);
    give_up(page);
    page = {.size = page.size, .store = change.store, .is_asleep = page.is_asleep, .moves = page.moves + 1};
    count(page, 1);
  }
  chores.attempt();
}

void Pages::refill(std::span<const Change> changes, const FindImages& images_of) {
  Table fresh;
  std::vector<Span> runs;
  for (const auto& [span, store] : changes) {
    Page& page = fresh[span.start] = pages_.at(span.start);
    page.store = store;
    page.is_asleep &= store != nullptr;
    add_to_runs(runs, span);
  }
  std::vector<Image> places = images_of(runs);
  for (Span run : runs) places.push_back({run.start, run});
  map_all(fresh, places);
  for (auto& [start, page] : fresh) {
    count(pages_.at(start), -1);
    count(pages_.at(start) = std::move(page), 1);
  }
}

void Pages::set_asleep(Address start, bool is_asleep) {
  Page& page = pages_.at(start);
  count(page, -1);
  page.is_asleep = is_asleep && !page.is_on_card();
  count(page, 1);
}

size_t Pages::map(const Table& table, Address start, std::span<const Span> runs) {
  std::vector<Span> mapped;
  mapped.reserve(1 + (&table == &pages_ ? bytes_.unmapped / kPageSize : 0));
  chores.prepare(mapped.capacity() + 1);  // and one for the caller
  size_t count = 0;
  try {
    for (Span run : runs)
      for (auto page = table.find(run.start); page != table.end() && page->first < run.end();
           start += page++->second.size, ++count)
        if (page->second.handle) {
          driver_->map(start, page->second.size, *page->second.handle);
          add_to_runs(mapped, {start, page->second.size});
        }
    for (Span run : mapped) open(run);
  } catch (...) {
    for (Span run : mapped) chores.unmap(run.start, run.size);
    throw;
  }
  return count;
}

bool Pages::add_reader(int device) {
  if (std::ranges::count(readers_, device)) return false;
  readers_.push_back(device);
  return true;
}

void Pages::reopen() {
  for (auto page = pages_.begin(); page != pages_.end();) {
    Span run{page->first, 0};
    for (; page != pages_.end() && page->first == run.end(); ++page) run.size += page->second.size;
    for_each_mapped(run, [&](Span mapped) { open(mapped); });
  }
}

}  // namespace vrampool::core
