// Memory as pages mapped into one range of addresses, where any whole page can be given back.
#pragma once

#include <optional>

#include "driver/driver.hpp"
#include "supply/chores.hpp"
#include "supply/supply.hpp"

namespace vrampool::core {

// A page's position in the range.
using Slot = uint32_t;

constexpr size_t pages_for(size_t size) { return round_up(size, kPageSize) / kPageSize; }

// Calls `visit(first, count)` for each stretch of the indices below `size` that are `wanted`.
template <class Wanted, class Visit>
void for_each_stretch(size_t size, Wanted wanted, Visit visit) {
  for (size_t first = 0, end; first < size; first = end + 1) {
    for (end = first; end < size && wanted(end);) ++end;
    if (end > first) visit(first, end - first);
  }
}

class Pages {
 public:
  // New pages at the front of a stretch of unmapped addresses.
  struct Growth {
    Range* gap;
    size_t pages;
  };

  Pages(CountedDriver& driver, FreeSpace& space, int device);

  Chores chores;

  size_t count() const { return count_; }
  size_t slots() const { return handles_.size(); }
  Slot slot_of(Address address) const { return static_cast<Slot>((address - base_) / kPageSize); }
  Address address_of(Slot slot) const { return base_ + size_t{slot} * kPageSize; }
  bool is_home(Address address) const { return address - base_ < slots() * kPageSize; }
  uint64_t serial_of(Slot slot, PageListener listener);

  // The fewest new pages that make a hole of this size for the lane, counting the free bytes before a gap.
  std::optional<Growth> plan(size_t size, const Lane& lane) const;
  // Adds clean pages, all or none: as planned, or wherever there is room.
  void grow(Growth growth);
  void grow_anywhere(size_t pages);

  // Takes up to this many whole clean pages off the books, highest first, and marks their slots.
  std::vector<bool> withdraw(size_t most);
  // Queues the calls that give withdrawn pages back.
  void release(const std::vector<bool>& withdrawn);

  // Maps these pages side by side at `start`, all or none. A failure takes one chore.
  void map(Address start, std::span<const Slot> slots);
  void unmap_later(Address start, size_t pages) { chores.unmap(start, pages * kPageSize); }

  // False if the device had access already. Later mappings are open to it; see reopen() for earlier ones.
  bool add_reader(int device);
  void remove_last_reader() { readers_.pop_back(); }
  void reopen();
  void open(Address start, size_t pages) { driver_->open(start, pages * kPageSize, readers_); }

 private:
  void add_pages(std::span<const Growth> growths);
  void release_handles(const std::vector<bool>& marked);
  std::vector<Range*> gaps() const;

  CountedDriver& driver_;
  FreeSpace& space_;
  std::vector<int> readers_;  // the pool's own device first
  Address base_ = 0;
  std::vector<std::optional<PageHandle>> handles_;
  size_t count_ = 0;
  Lane unmapped_;
  std::unordered_map<Slot, uint64_t> serials_;  // of the pages that were asked about
  uint64_t last_serial_ = 0;
  PageListener listener_ = nullptr;
};

}  // namespace vrampool::core
