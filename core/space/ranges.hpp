// Ranges of addresses, and bitmap bins that find a close fit among them in constant time. Plain arithmetic.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "base/sizes.hpp"

namespace vrampool::core {

using Address = uintptr_t;
// Time as fences cut it: a free is stamped with the epoch that the next fence will close.
using Epoch = uint64_t;

constexpr size_t kAlignment = 512;
// The smallest page. Every page's size and address is a multiple of it.
constexpr size_t kPageSize = 4 * kMiB;
// A part of the pool's addresses. The coarse one has large pages, for large blocks. The spare one has a few
// small pages, for requests that would otherwise grow the pool.
using Zone = uint8_t;
constexpr Zone kSpare = 0, kFine = 1, kCoarse = 2, kZones = 3;
// Requests up to this share pages of their own, so that they can't pin the pages of large blocks.
constexpr size_t kLargestSmall = kMiB;
// 32 rows of 32 bins reach this far.
constexpr size_t kSizeBound = size_t{1} << 45;

struct Span {
  Address start;
  size_t size;

  Address end() const { return start + size; }
};

// The least that covers both. An empty one counts for nothing.
inline Span around(Span one, Span other) {
  if (one.size == 0 || other.size == 0) return one.size ? one : other;
  Address start = std::min(one.start, other.start);
  return {start, std::max(one.end(), other.end()) - start};
}

// Joins it to the last, if it follows that.
inline void add_to_runs(std::vector<Span>& runs, Span next) {
  if (runs.empty() || runs.back().end() != next.start) return runs.push_back(next);
  runs.back().size += next.size;
}

struct Lane;

struct Range {
  enum class State : uint8_t {
    free,
    live,
    just_freed,        // still whole, and still in the block table
    awaiting_streams,  // freed, but streams that were recorded for it may still use it
    on_loan,           // freed here, but another process still uses it
    carved             // a page of small blocks, or a part of a stitched block
  };

  // Which streams may use a live block.
  enum class Users : uint8_t {
    own_stream,
    known,  // and those that were recorded, or other processes
    any
  };

  // What a live block counts as. Only its pages tell where it lies.
  enum class Rest : uint8_t { awake, asleep, discarded };

  Address start = 0;
  size_t size = 0;
  // Neighbours by address. A chain ends where a slab, a zone or a page of small blocks ends.
  Range *before = nullptr, *after = nullptr;
  // Free: the bin's list. Live: `next` is the block table's chain, and `previous` a stitched block's first
  // part. A part: `next` is the next part.
  Range *previous = nullptr, *next = nullptr;
  // Free: where it lies. Live: where it will go.
  Lane* lane = nullptr;
  Epoch freed_in = 0;
  uint16_t bin = 0;
  State state = State::carved;
  uint8_t owner = 0;
  Zone zone = kFine;
  bool small = false;
  bool stitched = false;
  bool subdivided = false;
  Users users = Users::own_stream;
  // The rest is only for what is in the block table.
  bool is_left_off_card = false;   // by the pager's choice, at its last use
  bool is_newly_visited = false;   // that use did not follow one by the same kernel
  alignas(4) uint16_t region = 0;  // so that one instruction tests these three
  Rest rest = Rest::awake;
  bool sleeps_alone = false;          // and not with the process. It stays set if mere use wakes the block
  uint32_t made_at = 0, used_at = 0;  // in launches
  uint32_t used_by = 0;               // the last kernel that named it

  bool is_plain() const { return !region && rest == Rest::awake && !sleeps_alone; }
  bool is_awake() const { return rest == Rest::awake; }
  Address end() const { return start + size; }
};

// Visits the bytes of a block, at home.
template <class Visit>
void for_each_part(const Range& block, Visit visit) {
  if (!block.stitched) return visit(Span{block.start, block.size});
  for (const Range* part = block.previous; part; part = part->next) visit(Span{part->start, part->size});
}

// Recycles Range objects, so that freeing a block never allocates.
class RangeStore {
 public:
  // After this, `count` calls of make() can't fail.
  void prepare(size_t count) {
    while (spare_count_ < count) [[unlikely]]
      add_chunk();
  }

  Range* make(Address start, size_t size) {
    prepare(1);
    Range* range = spare_;
    spare_ = range->next;
    --spare_count_;
    *range = {.start = start, .size = size};
    return range;
  }

  void recycle(Range* range) {
    range->next = spare_;
    spare_ = range;
    ++spare_count_;
  }

  // Cuts at `address`, and returns the upper part as a twin of the lower.
  Range* split(Range* range, Address address) {
    Range* upper = make(address, range->end() - address);
    upper->zone = range->zone;
    upper->small = range->small;
    upper->lane = range->lane;
    upper->freed_in = range->freed_in;
    upper->before = range;
    upper->after = range->after;
    if (range->after) range->after->before = upper;
    range->after = upper;
    range->size -= upper->size;
    return upper;
  }

  void swallow_next(Range* range) {
    Range* upper = range->after;
    range->size += upper->size;
    if (upper->freed_in > range->freed_in) range->freed_in = upper->freed_in;
    range->after = upper->after;
    if (range->after) range->after->before = range;
    recycle(upper);
  }

 private:
  using Chunk = std::array<Range, 256>;

  [[gnu::noinline]] void add_chunk() {
    for (Range& range : *chunks_.emplace_back(std::make_unique<Chunk>())) recycle(&range);
  }

  Range* spare_ = nullptr;
  size_t spare_count_ = 0;
  std::vector<std::unique_ptr<Chunk>> chunks_;
};

// 32 bins per power of two, so sizes in one bin differ by at most 3%.
class Bins {
 public:
  void insert(Range* range) {
    unsigned bin = bin_of(range->size);
    range->bin = static_cast<uint16_t>(bin);
    Range *previous = nullptr, *next = heads_[bin];
    // A few large ranges keep to one order, so that a loop's placements do not depend on its past.
    for (int looks = range->small ? 0 : kMostLooks; next && looks > 0; --looks) {
      if (std::pair(next->size, next->start) > std::pair(range->size, range->start)) break;
      previous = std::exchange(next, next->next);
    }
    range->previous = previous;
    range->next = next;
    if (next) next->previous = range;
    (previous ? previous->next : heads_[bin]) = range;
    columns_[bin / 32] |= 1u << bin % 32;
    rows_ |= 1u << bin / 32;
  }

  void remove(Range* range) {
    if (range->next) range->next->previous = range->previous;
    if (range->previous) {
      range->previous->next = range->next;
      return;
    }
    unsigned bin = range->bin;
    if ((heads_[bin] = range->next)) return;
    if (!(columns_[bin / 32] &= ~(1u << bin % 32))) rows_ &= ~(1u << bin / 32);
  }

  // Looks in the request's own bin first: tensors mostly want a hole of exactly their size.
  Range* find(size_t size) const {
    unsigned bin = bin_of(size);
    Range *best = nullptr, *range = heads_[bin];
    for (int looks = 0; range && looks < kMostLooks; ++looks, range = range->next) {
      if (range->size == size) return range;
      if (range->size > size && (!best || range->size < best->size)) best = range;
    }
    return best ? best : first_above(bin);
  }

  // `visit` may not change the bins.
  template <class Visit>
  void for_each(size_t least, Visit visit) const {
    unsigned bin = bin_of(least);
    for (Range* head = heads_[bin] ? heads_[bin] : first_above(bin); head; head = first_above(head->bin))
      for (Range* range = head; range; range = range->next)
        if (range->size >= least) visit(range);
  }

  // Roughly the largest first, and of equals those freed lately. False if there are more than `most`.
  template <class Visit>
  bool for_largest(size_t least, size_t most, Visit visit) const {
    for (uint32_t rows = rows_; rows; rows ^= std::bit_floor(rows)) {
      auto row = static_cast<unsigned>(std::bit_width(rows)) - 1;
      for (uint32_t columns = columns_[row]; columns; columns ^= std::bit_floor(columns)) {
        unsigned bin = row * 32 + static_cast<unsigned>(std::bit_width(columns)) - 1;
        if (bin < bin_of(least)) return true;
        for (Range* range = heads_[bin]; range; range = range->next) {
          if (most-- == 0) return false;
          visit(range);
        }
      }
    }
    return true;
  }

 private:
  static constexpr int kMostLooks = 8;

  static unsigned bin_of(size_t size) {
    size_t units = size / kAlignment;
    auto shift = static_cast<unsigned>(std::bit_width(units | 32)) - 6;
    return shift * 32 + static_cast<unsigned>(units >> shift);
  }

  Range* first_above(unsigned bin) const {
    unsigned row = bin / 32;
    uint32_t columns = columns_[row] & ~1u << bin % 32;
    if (!columns) {
      uint32_t rows = rows_ & ~1u << row;
      if (!rows) return nullptr;
      row = std::countr_zero(rows);
      columns = columns_[row];
    }
    return heads_[row * 32 + std::countr_zero(columns)];
  }

  uint32_t rows_ = 0;
  std::array<uint32_t, 32> columns_{};
  std::array<Range*, 32 * 32> heads_{};
};

}  // namespace vrampool::core
