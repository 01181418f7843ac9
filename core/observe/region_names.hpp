// The names of regions, and the one that each caller is in. They are the same for every device.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace vrampool::core {

// 0 is for blocks that are in no named region.
using RegionId = uint16_t;

namespace regions {

// Adds the name if it is new. Names are never removed.
RegionId named(const std::string& name);
// Refuses a name that was never added.
RegionId known(const std::string& name);
// Empty for 0.
std::string_view name(RegionId region);
bool any();

// A thread may be in a region, and so may the Python task that it runs. The one that was entered last counts.
struct Entry {
  RegionId region = 0;
  uint64_t order = 0;
};
Entry enter(RegionId region);
// Returns the one before.
Entry set_for_this_thread(Entry entry);
// Set by the Python module. It needs no GIL.
extern std::atomic<Entry (*)()> find_for_this_task;

// How many threads and tasks are in one. Not an atomic type, since PyTorch's side reads it too.
extern int visits;
inline void count_visits(int step) { std::atomic_ref<int>{visits} += step; }
RegionId find_current();
inline RegionId current() {
  return std::atomic_ref<int>{visits}.load(std::memory_order_relaxed) ? find_current() : 0;
}

// For a block that a library keeps for everyone, and so must not sleep with the region that first needed it.
struct Outside {
  const Entry before = set_for_this_thread(enter(0));
  ~Outside() { set_for_this_thread(before); }
};

}  // namespace regions
}  // namespace vrampool::core
