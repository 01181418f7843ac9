// Free ranges, kept in lanes by who may take them. Only neighbours in one lane merge: otherwise a busy
// stream would soak up the finished memory beside its own, and the other streams would grow for ever.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "space/ranges.hpp"

namespace vrampool::core {

struct Lane {
  Bins& bins(bool small, Zone zone = kFine) { return by_class[small ? kZones : zone]; }

  uint64_t stream = 0;  // the identity of the stream that may take from it at once, if there is one
  size_t bytes = 0;
  size_t blocks = 0;  // that will come to it when they are freed
  Epoch last_free = 0;
  bool held = false;    // by graphs
  uint16_t region = 0;  // of what they hold
  bool is_vouched = false;
  // Only a stream's lane is ever idle: it is empty, and off the list of those that are active.
  bool is_idle = false;
  Lane* next_active = nullptr;
  std::array<Bins, kZones + 1> by_class;
};

// Adjacent free ranges that one taker may use as one.
struct Hole : Span {
  Range* first;
};

// Lowest address first.
struct Holes : std::vector<Hole> {
  bool is_complete = true;  // or else there are smaller ones too

  // The one that has this byte, or null.
  const Hole* around(Address address) const;
};

// Which holes to look at: those around the largest ranges, so that the time does not depend on their number.
struct Reach {
  static constexpr size_t kFew = 128, kAll = SIZE_MAX;

  Zone coarsest;
  size_t wanted;  // scraps that are of no use to such a block, and have no page, may be left out
  size_t most;    // ranges, for each lane and zone
  Zone finest = kSpare;
};

class FreeSpace {
 public:
  RangeStore store;
  // All work on its ranges has finished, so anyone may take them.
  Lane clean;
  // The streams' lanes that may have ranges. A program can have thousands that don't.
  Lane* active = nullptr;

  // Takes the front of a free range.
  Range* take(Range* range, size_t size) {
    unlist(range);
    if (range->size > size) list(store.split(range, range->start + size));
    return range;
  }

  void give(Range* range, Lane& lane, Epoch freed_in) {
    range->lane = &lane;
    range->freed_in = freed_in;
    while (joins(range->after, range)) {
      unlist(range->after);
      store.swallow_next(range);
    }
    while (joins(range->before, range)) {
      range = range->before;
      unlist(range);
      range->lane = &lane;
      store.swallow_next(range);
    }
    if (range->freed_in > lane.last_free) lane.last_free = range->freed_in;
    // At once, so that a loop finds the pool as it left it, and meets its cached aliases again.
    if (range->small && range->size == kPageSize) [[unlikely]]
      return close_small_page(range);
    list(range);
  }

  // Takes [start, start + size) out of the hole that begins with `first`, which stays its first range.
  // The result's lane is the clean one only if all of it was clean.
  Range* carve(Range* first, Address start, size_t size);
  // From the smallest of the holes that has room, or null.
  Range* carve_best(const Holes& holes, size_t size, bool page_aligned = false);

  // Moves the ranges freed in or before an epoch to another lane, which counts them as freed no earlier
  // than `restamp`.
  void move(Lane& from, Lane& to, Epoch up_to, Epoch restamp = 0);

  // The large holes that the lane and the clean lane make together.
  Holes holes(Lane& lane, Reach reach);
  // Tries a few of those, then more and more, until `attempt` returns a range.
  template <class Attempt>
  Range* search(Lane& lane, Reach reach, Attempt attempt) {
    for (size_t count = Reach::kFew;; count *= 4) {
      Holes found = holes(lane, {reach.coarsest, reach.wanted, std::min(count, reach.most), reach.finest});
      if (Range* range = attempt(found); range || found.is_complete || count >= reach.most) return range;
    }
  }
  bool is_usable(const Range* range, const Lane& lane) const {
    return range && range->state == Range::State::free && (range->lane == &lane || range->lane == &clean);
  }

  // Gives a page that was taken from the large ranges over to small blocks, and takes the first of them.
  Range* open_small_page(Range* page, size_t first_block);

  void unlist(Range* range) {
    range->lane->bins(range->small, range->zone).remove(range);
    range->lane->bytes -= range->size;
    range->state = Range::State::carved;
  }

 private:
  void close_small_page(Range* whole);

  void list(Range* range) {
    range->state = Range::State::free;
    range->lane->bins(range->small, range->zone).insert(range);
    range->lane->bytes += range->size;
    if (range->lane->is_idle) [[unlikely]] {
      range->lane->is_idle = false;
      range->lane->next_active = std::exchange(active, range->lane);
    }
  }

  // A stream does soak up a clean neighbour of less than a page. Else a program with one stream, which has no
  // reason to fence, would be left with its free memory cut up by scraps.
  bool joins(const Range* neighbour, const Range* range) const {
    if (!neighbour || neighbour->state != Range::State::free) return false;
    const Lane* lane = range->lane;
    return neighbour->lane == lane ||
           (neighbour->lane == &clean && neighbour->size < kPageSize && lane->stream && !lane->held);
  }

  std::unordered_map<Address, Range*> small_pages_;
};

}  // namespace vrampool::core
