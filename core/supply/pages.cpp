#include "supply/pages.hpp"

#include <algorithm>

namespace vrampool::core {

// The finest zone can serve every block, so it alone has addresses for the whole card on any machine.
Pages::Pages(CountedDriver& driver, FreeSpace& space, int device)
    : chores(driver), driver_(driver), space_(space), readers_{device} {
  size_t size = driver.uncounted().plan_pages(device, kPageSize).addresses;
  capacity_ = std::min(size, round_up(driver.uncounted().total_memory(device), kPageSize));
  size_t coarsest = round_down((size - capacity_) / 3, kPageSize);
  std::array<size_t, kZones> sizes{capacity_, size - capacity_ - coarsest, coarsest};
  space.store.prepare(kZones);
  home_ = {driver.uncounted().reserve_addresses(size, kPageSize), size};
  Address start = home_.start;
  for (Zone zone = 0; zone < kZones && sizes[zone] > 0; start += sizes[zone++]) {
    Range* gap = space.store.make(start, sizes[zone]);
    gap->zone = zone;
    space.give(gap, unmapped_, 0);
  }
}

bool Pages::is_home(Address address) const {
  auto has_it = [&](Span home) { return address - home.start < home.size; };
  return has_it(home_) || std::ranges::any_of(host_homes_, has_it);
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
  auto fill = [&](Range* gap) {
    if (size == 0) return;
    growths.push_back({gap, std::min(size, gap->size)});
    size -= growths.back().size;
  };
  // Every gap has room for a page.
  for (int finer = zone; finer >= 0; --finer)
    gaps(static_cast<Zone>(finer)).for_largest(0, size / kPageSize, fill);
  // Vacated pages take up addresses but no memory, so the finest zone can fill before the card does.
  for (Zone coarser = zone + 1; vacated_ > 0 && coarser < kZones; ++coarser)
    gaps(coarser).for_largest(0, size / kPageSize, fill);
  return size == 0 ? growths : std::vector<Growth>();
}

std::vector<Pages::Growth> Pages::plan_on_host(size_t size, size_t most) {
  Range* gap = gaps(kHostZone).find(size);
  if (!gap) {
    size_t addresses = 2 * round_up(std::max(size, most), kPageSize);
    space_.store.prepare(1);
    host_homes_.reserve(host_homes_.size() + 1);
    // The page to spare keeps runs of pages from joining across two reservations.
    host_homes_.push_back(
        {driver_.uncounted().reserve_addresses(addresses + kPageSize, kPageSize), addresses});
    gap = space_.store.make(host_homes_.back().start, addresses);
    gap->zone = kHostZone;
    space_.give(gap, unmapped_, 0);
  }
  return {{gap, size}};
}

void Pages::create(Page& page) {
  int device = readers_[0];
  page.handle = page.is_on_host ? driver_->create_host_page(device, page.size)
                                : driver_->create_page(device, page.size);
}

void Pages::grow(std::span<const Growth> growths, Cut cut) {
  chores.finish();
  space_.store.prepare(growths.size());
  Table fresh;
  for (auto [gap, size] : growths) {
    size_t largest = gap->zone == 0 ? kPageSize : cut.largest;
    if (cut.ends_small) fresh[gap->start + (size -= kPageSize)] = {kPageSize};
    // Of nearly one size, since the largest decide what a block pins.
    for (size_t count = round_up(size, largest) / largest; count > 0; --count) {
      size_t page = round_down(size / count, kPageSize);
      fresh[gap->start + (size -= page)] = {.size = page, .is_on_host = gap->zone == kHostZone};
    }
  }
  chores.prepare(fresh.size() + growths.size());
  size_t mapped = 0;
  try {
    for (auto& [start, page] : fresh) create(page);
    for (; mapped < growths.size(); ++mapped) {
      Span run{growths[mapped].gap->start, growths[mapped].size};
      map(fresh, run.start, {&run, 1});
    }
  } catch (...) {
    for (auto [gap, size] : growths.first(mapped)) chores.unmap(gap->start, size);
    for (auto& [start, page] : fresh)
      if (page.handle) chores.release_page(*page.handle);
    chores.attempt();
    throw;
  }
  pages_.merge(fresh);
  for (auto [gap, size] : growths) {
    (gap->zone == kHostZone ? host_bytes_ : bytes_) += size;
    space_.give(space_.take(gap, size), space_.clean, 0);
  }
}

Holes Pages::highest_clean(size_t bytes, Zone finest, size_t most_holes) const {
  Holes holes = space_.holes(space_.clean, {kCoarsestZone, kPageSize, most_holes}), chosen;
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
  for (const Hole& run : pages) {
    space_.give(space_.carve(run.first, run.start, run.size), unmapped_, 0);
    for_each_present(run, [&](Span mapped) { chores.unmap(mapped.start, mapped.size); });
    for (auto page = pages_.find(run.start); page != pages_.end() && page->first < run.end();) {
      if (page->second.handle) give_up(page->second);
      --vacated_;
      page = pages_.erase(page);
    }
  }
}

// Whatever takes its place is another page to other processes.
void Pages::give_up(Page& page) {
  chores.release_page(*std::exchange(page.handle, std::nullopt));
  if (uint64_t serial = std::exchange(page.serial, 0); serial && listener_) listener_(readers_[0], serial);
  count_for(page) -= page.size;
  ++vacated_;
  strays_ -= std::exchange(page.is_stray, false);
}

Span Pages::first_on_host(Span pages) const {
  Span run{0, 0};
  for (auto page = pages_.lower_bound(pages.start); page != pages_.end() && page->first < pages.end();
       ++page) {
    if (!page->second.is_stray && run.size > 0) break;
    if (page->second.is_stray) run = {run.size > 0 ? run.start : page->first, run.size + page->second.size};
  }
  return run;
}

std::vector<Span> Pages::present() const {
  std::vector<Span> found;
  for (const auto& [start, page] : pages_)
    if (page.handle) found.push_back({start, page.size});
  return found;
}

void Pages::vacate(std::span<const Span> runs, std::span<const Image> images) {
  size_t calls = images.size() + runs.size();
  for (Span run : runs) calls += run.size / kPageSize;
  chores.prepare(calls);
  for (const Image& image : images) chores.unmap(image.start, image.home.size);
  for (Span run : runs) {
    chores.unmap(run.start, run.size);
    for (auto page = pages_.find(run.start); page != pages_.end() && page->first < run.end(); ++page)
      give_up(page->second);
  }
  chores.attempt();
}

void Pages::refill(std::span<const Span> runs, std::span<const Image> images, size_t room, size_t host_room) {
  chores.finish();
  Table fresh;
  std::vector<Image> places;
  for (Span run : runs) {
    places.push_back({run.start, run});
    for (auto page = pages_.find(run.start); page != pages_.end() && page->first < run.end(); ++page) {
      size_t size = page->second.size;
      bool is_on_host = size > room;
      if (is_on_host && size > host_room)
        throw Error(VRAMPOOL_OUT_OF_MEMORY, "the pool has no room for a page");
      (is_on_host ? host_room : room) -= size;
      fresh[page->first] = {
          .size = size, .is_on_host = is_on_host, .is_stray = is_on_host && !is_in_host_zone(page->first)};
    }
  }
  places.insert(places.end(), images.begin(), images.end());
  chores.prepare(fresh.size() + places.size());
  size_t mapped = 0;
  try {
    for (auto& [start, page] : fresh) create(page);
    for (; mapped < places.size(); ++mapped) map(fresh, places[mapped].start, {&places[mapped].home, 1});
  } catch (...) {
    for (const Image& place : std::span(places).first(mapped)) chores.unmap(place.start, place.home.size);
    for (auto& [start, page] : fresh)
      if (page.handle) chores.release_page(*page.handle);
    chores.attempt();
    throw;
  }
  for (const auto& [start, page] : fresh) {
    count_for(pages_.at(start) = page) += page.size;
    strays_ += page.is_stray;
  }
  vacated_ -= fresh.size();
}

size_t Pages::map(const Table& table, Address start, std::span<const Span> runs) {
  Span mapped{start, 0};
  size_t count = 0;
  try {
    for (Span run : runs)
      for (auto page = table.find(run.start); page != table.end() && page->first < run.end();
           ++page, ++count) {
        driver_->map(mapped.end(), page->second.size, *page->second.handle);
        mapped.size += page->second.size;
      }
    open(mapped);
  } catch (...) {
    if (mapped.size > 0) chores.unmap(start, mapped.size);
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
    for_each_present(run, [&](Span mapped) { open(mapped); });
  }
}

}  // namespace vrampool::core
