// Stitching. An alias maps scattered pages a second time, side by side, so that they can serve one block.
// The pages stay mapped at home, which keeps the ownership: making an alias never waits for the GPU.
#pragma once

#include <list>
#include <map>

#include "supply/pages.hpp"

namespace vrampool::core {

class Aliases {
 public:
  Aliases(CountedDriver& driver, FreeSpace& space, Pages& pages)
      : driver_(driver), space_(space), pages_(pages) {}

  // A block on any stretch of a cached alias whose pages all lie in these holes, or null.
  Range* reuse(const std::vector<Hole>& holes, size_t size);
  // A block on newly mapped addresses. The holes must have enough whole pages.
  Range* stitch(const std::vector<Hole>& holes, size_t size);
  // Gives a stitched block's parts to a lane.
  void take_apart(Range* block, Lane& lane, Epoch now);

  // Sizes that never repeat would stitch for ever, at some 30 us a page. Past this budget the pool grows.
  bool can_afford(size_t pages, uint64_t bytes_requested);

  bool is_overfull() const { return was_refused_ || cached_pages_ > kCachedPerPage * pages_.count(); }
  // The driver is out of mappings or addresses, so the next eviction drops every idle alias.
  void note_refusal() { was_refused_ = true; }
  // Drops the least recently used aliases that no block and no unfinished work can touch, until the rest fit.
  void evict(Epoch finished);
  // For when no graph holds any memory: aliases that graphs held may go once this epoch has finished.
  void release_holds(Epoch now);
  // Queues the unmapping of these pages wherever an alias has them.
  void forget(const std::vector<bool>& withdrawn);
  // An upper bound for unmapping any set of pages.
  size_t most_chores() const { return cached_pages_ + aliases_.size(); }
  void reopen();
  Slot slot_at(Address address) const {
    const Alias& alias = *std::prev(by_address_.upper_bound(address))->second;
    return alias.slots[(address - alias.start) / kPageSize];
  }

 private:
  // In multiples of the pool's pages, because fixed byte bounds suit only one scale of program. With half
  // this cache, loops over several streams evict aliases that they need again, and never settle.
  static constexpr size_t kCachedPerPage = 8;
  static constexpr size_t kBudgetPerPage = 32;
  // Pages asked for that earn one page of stitching, which keeps its cost near that of writing them once.
  static constexpr size_t kPagesPerRefill = 16;
  static constexpr Slot kGone = ~Slot{0};

  // Addresses that a new alias keeps, in multiples of its first block.
  static constexpr size_t kRoomToExtend = 4;

  struct Mapping {
    uint64_t stitch;    // which one made it
    size_t after_twin;  // the position after the page's last earlier one in this alias, or 0
  };
  struct Alias {
    Address start = 0;
    size_t capacity = 0;  // in pages
    std::vector<Slot> slots;
    std::vector<Mapping> mappings;  // one per slot
    size_t blocks = 0;
    Epoch last_free = 0;
    uint64_t last_use = 0;
    bool held = false;  // a graph may know its addresses
  };
  using Entry = std::list<Alias>::iterator;

  void index(const std::vector<Hole>& holes);
  bool is_free(Slot slot) const { return slot < hole_at_.size() && hole_at_[slot]; }
  std::optional<size_t> first_free_stretch(const Alias& alias, size_t pages) const;
  size_t free_tail(const Alias& alias, size_t most) const;
  std::vector<Slot> pick_pages(const std::vector<Hole>& holes, size_t count,
                               std::span<const Slot> taken) const;
  Entry add_alias(size_t capacity);
  void extend(Alias& alias, const std::vector<Slot>& slots);
  Range* assemble(Alias& alias, size_t first, size_t size);
  void free_addresses_later(const Alias& alias);
  template <class Doomed>
  void unmap(Entry alias, Doomed doomed);

  CountedDriver& driver_;
  FreeSpace& space_;
  Pages& pages_;
  std::list<Alias> aliases_;  // oldest first
  std::map<Address, Entry> by_address_;
  std::vector<Range*> hole_at_;  // per slot: the first range of the hole that holds all of the page
  size_t cached_pages_ = 0;
  uint64_t uses_ = 0, stitches_ = 0;
  size_t spent_ = 0;
  uint64_t refills_ = 0;
  bool is_resting_ = false, was_refused_ = false;
};

}  // namespace vrampool::core
