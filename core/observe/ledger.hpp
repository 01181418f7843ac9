// Who holds how much.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <utility>

#include "observe/owners.hpp"
#include "observe/recent_peak.hpp"
#include "observe/region_names.hpp"

namespace vrampool::core {

constexpr size_t kNoLimit = VRAMPOOL_NO_LIMIT;

// One owner's part of one pool.
struct Usage {
  size_t bytes = 0, peak_bytes = 0;
  size_t peak_before_reset = 0;
  size_t high_water = 0;  // a peak that only trimming lowers
  size_t asleep = 0;      // beside `bytes`
  size_t blocks = 0, peak_blocks = 0;
  size_t limit = kNoLimit;
  // Its own bytes plus the pool's unused ones: what the library would call reserved.
  size_t reach = 0, peak_reach = 0;
  uint64_t bytes_ever = 0, blocks_ever = 0;

  size_t peak_ever() const { return std::max(peak_before_reset, peak_bytes); }
};

struct RegionUsage {
  size_t bytes = 0, asleep = 0;
};

// What the mover has copied, and for how long work was held up by that.
struct Paging {
  uint64_t in = 0, out = 0;
  double seconds = 0;
};

class Ledger {
 public:
  size_t reserved = 0, peak_reserved = 0;
  size_t in_use = 0, peak_in_use = 0;
  size_t overflow = 0;  // the part of `reserved` in host memory
  size_t asleep = 0;    // in live blocks that count neither as in use nor as reserved
  RecentPeak recent_peak;
  std::array<Usage, Owners::kMost> by_owner;
  std::map<RegionId, RegionUsage> by_region;  // of those that have had a block
  uint64_t growths = 0, shrinks = 0, released_ever = 0;
  Paging paging;

  size_t unused() const { return reserved - in_use; }
  size_t on_card() const { return reserved - overflow; }
  // Changes with every allocation and every free.
  uint64_t activity() const {
    uint64_t calls = 0;
    for (const Usage& usage : by_owner) calls += 2 * usage.blocks_ever - usage.blocks;
    return calls;
  }

  bool allows(Owner owner, size_t size) const {
    return by_owner[owner].bytes + size <= by_owner[owner].limit;
  }

  void add(Owner owner, size_t size) {
    Usage& usage = by_owner[owner];
    peak_in_use = std::max(peak_in_use, in_use += size);
    usage.peak_bytes = std::max(usage.peak_bytes, usage.bytes += size);
    usage.high_water = std::max(usage.high_water, usage.bytes);
    usage.peak_blocks = std::max(usage.peak_blocks, ++usage.blocks);
    usage.peak_reach = std::max(usage.peak_reach, reach(usage));
    usage.bytes_ever += size;
    ++usage.blocks_ever;
  }

  void remove(Owner owner, size_t size) {
    in_use -= size;
    recent_peak.note_free(size, in_use);
    by_owner[owner].bytes -= size;
    --by_owner[owner].blocks;
  }

  void note_asleep(Owner owner, size_t size) {
    in_use -= size;
    asleep += size;
    by_owner[owner].bytes -= size;
    by_owner[owner].asleep += size;
  }

  // `to_be_freed`: the block never comes back, so it makes no peak.
  void note_awake(Owner owner, size_t size, bool to_be_freed) {
    Usage& usage = by_owner[owner];
    in_use += size;
    asleep -= size;
    usage.bytes += size;
    usage.asleep -= size;
    if (to_be_freed) return;
    peak_in_use = std::max(peak_in_use, in_use);
    usage.peak_bytes = std::max(usage.peak_bytes, usage.bytes);
    usage.high_water = std::max(usage.high_water, usage.bytes);
  }

  void set_reserved(size_t bytes) {
    size_t before = std::exchange(reserved, bytes);
    peak_reserved = std::max(peak_reserved, reserved);
    ++(reserved > before ? growths : shrinks);
    if (reserved > before) return;
    released_ever += before - reserved;
    for (Usage& usage : by_owner) usage.high_water = std::min(usage.high_water, reach(usage));
  }

  const Usage& usage(Owner owner) {
    Usage& usage = by_owner[owner];
    usage.peak_reach = std::max(usage.peak_reach, usage.reach = reach(usage));
    return usage;
  }

  size_t peak_reserved_ever() const { return std::max(reserved_before_reset_, peak_reserved); }
  size_t peak_in_use_ever() const { return std::max(in_use_before_reset_, peak_in_use); }

  void reset_peaks() {
    reserved_before_reset_ = peak_reserved_ever();
    in_use_before_reset_ = peak_in_use_ever();
    peak_reserved = reserved;
    peak_in_use = in_use;
  }

  void reset_peaks(Owner owner) {
    Usage& usage = by_owner[owner];
    usage.peak_before_reset = usage.peak_ever();
    usage.peak_bytes = usage.bytes;
    usage.peak_blocks = usage.blocks;
    usage.peak_reach = reach(usage);
  }

 private:
  size_t reach(const Usage& usage) const { return unused() + usage.bytes; }

  size_t reserved_before_reset_ = 0, in_use_before_reset_ = 0;
};

}  // namespace vrampool::core
