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

  // A block on a stretch of a cached alias whose bytes all lie in these holes, or null.
  Range* reuse(const Holes& holes, size_t size);
  // A block on newly mapped addresses. The holes' scraps must have the capacity.
  Range* stitch(const Holes& holes, size_t size);
  // Gives a stitched block's parts to a lane.
  void take_apart(Range* block, Lane& lane, Epoch now);

  bool wants_tidying() const { return was_refused_ || mappings_ > most_mappings(kCached); }
  // Aliases can't be dropped before the work on every stream has finished, so they may pile up.
  bool is_clogged() const { return mappings_ - held_mappings_ > most_mappings(kClogged); }
  // The driver is out of mappings or addresses, so the next eviction drops every idle alias.
  void note_refusal() { was_refused_ = true; }
  // Drops the least recently used aliases that no block and no unfinished work can touch, until the rest fit.
  void evict(Epoch finished);
  // Drops all such aliases, whether the rest fit or not.
  void evict_all(Epoch finished) {
    was_refused_ = true;
    evict(finished);
  }
  // For when no graph holds any memory: aliases that graphs held may go once this epoch has finished.
  void release_holds(Epoch now);
  // Queues the unmapping of these clean pages wherever an alias has them.
  void forget(const Holes& pages);
  // The same for any pages, in the aliases that no block and no unfinished work can touch.
  void forget_where_idle(std::span<const Span> runs, Epoch finished);
  // Wherever an alias has any of these runs of pages, which are in order.
  std::vector<Pages::Image> images_of(std::span<const Span> runs) const;
  void reopen();
  Span bounds() const {
    return by_address_.empty()
               ? Span{}
               : around(by_address_.begin()->second->addresses, by_address_.rbegin()->second->addresses);
  }
  bool has_address(Address address) const {
    auto next = by_address_.upper_bound(address);
    return next != by_address_.begin() && address < std::prev(next)->second->addresses.end();
  }
  // The same address, unless an alias maps it.
  Address home_of(Address address) const;

 private:
  // Of the pages that aliases map. Each costs the driver's time to drop.
  struct Bound {
    size_t per_page, beside;
  };
  // With half this cache, loops with changing shapes evict aliases that they need again, and never settle.
  static constexpr Bound kCached{4, 16384}, kClogged{32, 32768};
  // Addresses that a new alias keeps, in multiples of its first block.
  static constexpr size_t kRoomToExtend = 4;

  // Pages that are neighbours at home too.
  struct Piece {
    Span home;
    Address start;
    uint64_t stitch;  // which one mapped it

    Address end() const { return start + home.size; }
  };
  struct Alias;
  using Entry = std::list<Alias>::iterator;
  // Where a piece ends.
  struct Seam {
    Entry alias;
    Address at;
    Address next_home;  // where the next piece starts, or 0. Most seams need no more than a look at that
  };
  // By the same place at home. Every free stretch that is more than a hole has a seam in a hole.
  using Seams = std::multimap<Address, Seam>;
  struct Alias {
    Span addresses{};
    size_t filled = 0, mappings = 0;
    std::vector<Piece> pieces;  // in order, less those that were forgotten
    std::vector<Seams::iterator> seams;
    size_t blocks = 0;
    Epoch last_free = 0;
    std::list<Alias>* list = nullptr;
  };
  // Free bytes of an alias, from within its piece `first` to within its piece `last`.
  struct Stretch : Span {
    Entry alias;
    size_t first, last;
  };

  template <class Visit>
  void for_each_stretch(const Holes& holes, size_t size, Visit visit);
  static Stretch stretch_from(Entry alias, size_t first, const Holes& holes, size_t most);
  static std::vector<Span> parts_of(const Stretch& stretch);
  bool has_twins(const Stretch& stretch) const;
  Range* stitch(const Holes& holes, size_t size, const std::optional<Stretch>& tail);
  Entry add_alias(size_t size);
  void extend(Entry alias, std::span<const Span> runs);
  Range* assemble(Entry alias, Span block, std::span<const Span> parts, const Holes& holes);
  void move(Entry alias, std::list<Alias>& list);
  void forget(Entry alias, const Holes& pages);
  void drop(Entry alias);
  template <class Visit>
  void for_each_mapped(const std::vector<Piece>& pieces, Visit visit) const;
  size_t count_mapped(const std::vector<Piece>& pieces) const;
  size_t most_mappings(Bound bound) const { return bound.per_page * pages_.table().size() + bound.beside; }

  CountedDriver& driver_;
  FreeSpace& space_;
  Pages& pages_;
  // An alias is held if a graph may know its addresses, or else busy if it has blocks. Longest idle first.
  std::list<Alias> idle_, busy_, held_;
  std::map<Address, Entry> by_address_;
  Seams seams_;
  size_t mappings_ = 0, held_mappings_ = 0;
  uint64_t stitches_ = 0;
  bool was_refused_ = false;
};

}  // namespace vrampool::core
