// The names of regions, and the one that each caller is in. They are the same for every device.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

namespace vrampool::core {

// 0 is for blocks that are in no named region.
using RegionId = uint8_t;

namespace regions {

// Adds the name if it is new. Names are never removed.
RegionId named(const std::string& name);
// Refuses a name that was never added.
RegionId known(const std::string& name);
// Empty for 0.
const std::string& name(RegionId region);
bool any();

// A thread may be in a region, and so may the Python task that it runs. The one that was entered last counts.
struct Entry {
  RegionId region = 0;
  uint64_t order = 0;
};
Entry enter(RegionId region);
// Returns the one before. Pools heed it only once they expect regions.
Entry set_for_this_thread(Entry entry);
// Set by the Python module. It needs no GIL.
extern std::atomic<Entry (*)()> find_for_this_task;
RegionId current();

// For a block that a library keeps for everyone, and so must not sleep with the region that first needed it.
struct Outside {
  const Entry before = set_for_this_thread(enter(0));
  ~Outside() { set_for_this_thread(before); }
};

// The same as any(), for code that can't spare the time of a call. Read it atomically.
extern bool are_in_use;

}  // namespace regions
}  // namespace vrampool::core
