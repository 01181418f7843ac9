#include "supply/pages.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace vrampool::core {

Pages::Pages(CountedDriver& driver, FreeSpace& space, int device)
    : chores(driver), driver_(driver), space_(space), readers_{device} {
  size_t size = driver.uncounted().plan_pages(device, kPageSize).addresses;
  handles_.resize(size / kPageSize);
  space.store.prepare(1);
  base_ = driver.uncounted().reserve_addresses(size, kPageSize);
  space.give(space.store.make(base_, size), unmapped_, 0);
}

std::vector<Range*> Pages::gaps() const {
  std::vector<Range*> found;
  unmapped_.by_class[false].for_each(0, [&](Range* gap) { found.push_back(gap); });
  std::ranges::sort(found, {}, &Range::start);
  return found;
}

std::optional<Pages::Growth> Pages::plan(size_t size, const Lane& lane) const {
  std::optional<Growth> best;
  for (Range* gap : gaps()) {
    size_t at_hand = 0;
    for (Range* range = gap->before; space_.is_usable(range, lane); range = range->before)
      at_hand += range->size;
    size_t missing = round_up(size - std::min(at_hand, size - 1), kPageSize);
    if (missing <= gap->size && (!best || missing / kPageSize < best->pages))
      best = {gap, missing / kPageSize};
  }
  return best;
}

void Pages::grow(Growth growth) { add_pages({&growth, 1}); }

void Pages::grow_anywhere(size_t pages) {
  std::vector<Growth> growths;
  for (Range* gap : gaps()) {
    if (pages == 0) break;
    growths.push_back({gap, std::min(pages, gap->size / kPageSize)});
    pages -= growths.back().pages;
  }
  if (pages > 0) throw Error(VRAMPOOL_OUT_OF_MEMORY, "the pool is out of addresses");
  add_pages(growths);
}

void Pages::add_pages(std::span<const Growth> growths) {
  chores.finish();
  space_.store.prepare(growths.size());
  size_t calls_to_undo = 0;
  for (Growth growth : growths) calls_to_undo += growth.pages + 1;
  chores.prepare(calls_to_undo);
  std::vector<bool> created(slots());
  size_t mapped = 0;
  try {
    for (auto [gap, pages] : growths) {
      std::vector<Slot> fresh(pages);
      std::iota(fresh.begin(), fresh.end(), slot_of(gap->start));
      for (Slot slot : fresh) {
        handles_[slot] = driver_->create_page(readers_[0], kPageSize);
        created[slot] = true;
      }
      map(gap->start, fresh);
      ++mapped;
    }
  } catch (...) {
    for (auto [gap, pages] : growths.first(mapped)) unmap_later(gap->start, pages);
    release_handles(created);
    chores.attempt();
    throw;
  }
  for (auto [gap, pages] : growths) {
    space_.give(space_.take(gap, pages * kPageSize), space_.clean, 0);
    count_ += pages;
  }
}

std::vector<bool> Pages::withdraw(size_t most) {
  std::vector<bool> withdrawn(slots());
  std::vector<Hole> holes = space_.holes(space_.clean);
  space_.store.prepare(2 * holes.size() + 2);
  for (auto hole = holes.rbegin(); hole != holes.rend(); ++hole) {
    size_t pages = std::min(most, hole->whole_pages());
    if (pages == 0) continue;
    Address start = round_down(hole->end(), kPageSize) - pages * kPageSize;
    space_.give(space_.carve(hole->first, start, pages * kPageSize), unmapped_, 0);
    std::fill_n(withdrawn.begin() + slot_of(start), pages, true);
    count_ -= pages;
    most -= pages;
  }
  return withdrawn;
}

void Pages::release(const std::vector<bool>& withdrawn) {
  for_each_stretch(
      slots(), [&](size_t slot) { return withdrawn[slot]; },
      [&](size_t first, size_t pages) { unmap_later(address_of(static_cast<Slot>(first)), pages); });
  release_handles(withdrawn);
}

void Pages::release_handles(const std::vector<bool>& marked) {
  for (Slot slot = 0; slot < slots(); ++slot) {
    if (!marked[slot]) continue;
    chores.release_page(*std::exchange(handles_[slot], {}));
    if (auto named = serials_.extract(slot); named && listener_) listener_(readers_[0], named.mapped());
  }
}

uint64_t Pages::serial_of(Slot slot, PageListener listener) {
  listener_ = listener;
  return serials_.try_emplace(slot, ++last_serial_).first->second;
}

void Pages::map(Address start, std::span<const Slot> slots) {
  size_t mapped = 0;
  try {
    for (; mapped < slots.size(); ++mapped)
      driver_->map(start + mapped * kPageSize, kPageSize, *handles_[slots[mapped]]);
    open(start, mapped);
  } catch (...) {
    if (mapped > 0) unmap_later(start, mapped);
    throw;
  }
}

bool Pages::add_reader(int device) {
  if (std::ranges::count(readers_, device)) return false;
  readers_.push_back(device);
  return true;
}

void Pages::reopen() {
  for_each_stretch(
      slots(), [&](size_t slot) { return handles_[slot].has_value(); },
      [&](size_t first, size_t pages) { open(address_of(static_cast<Slot>(first)), pages); });
}

}  // namespace vrampool::core
