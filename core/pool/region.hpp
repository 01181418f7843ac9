// A part of a pool with pages of its own, so that it can sleep alone. Each pool has one for the blocks that
// are in no named region.
#pragma once

#include "observe/region_names.hpp"
#include "pool/reclaimer.hpp"

namespace vrampool::core {

// Pages that leave the card, and come back, in one step.
struct Batch {
  std::vector<Span> pages;
  std::vector<size_t> offsets;  // of each, in the backup
  size_t size = 0;
  std::shared_ptr<void> backup;  // pinned. Null if the contents are not kept
};

struct Region {
  enum class State {
    awake,
    moving,  // in either direction. Whoever moves it has its batches and pages to itself, with no lock
    asleep
  };

  Region(const PoolSetting& setting, BlockTable& blocks, RegionId its_id)
      : fences(setting.driver, setting.captures),
        arena(setting, blocks, fences),
        reclaimer(setting, fences, arena),
        id(its_id) {}

  bool is_awake() const { return state == State::awake; }

  Fences fences;
  Arena arena;
  Reclaimer reclaimer;
  const RegionId id;
  size_t in_use = 0;  // kept only for a named one

  bool has_freed_strays = false;  // perhaps: see Pages::has_strays

  State state = State::awake;
  int visitors = 0;  // calls that have let go of the lock, and count on the pages to stay
  std::vector<Batch> batches;
  // These two belong to whoever puts it to sleep.
  bool is_discarded = false;
  bool sleeps_by_name = false;  // so it does not wake with the process

  std::unique_ptr<Region> next;
};

// Made and destroyed under the pool's lock.
class Stay {
 public:
  explicit Stay(Region& region) : region_(region) { ++region.visitors; }
  Stay(const Stay&) = delete;
  ~Stay() { --region_.visitors; }

 private:
  Region& region_;
};

}  // namespace vrampool::core
