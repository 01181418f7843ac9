// The names of regions, and the one that each thread is in. They are the same for every device.
#pragma once

#include <cstdint>
#include <string>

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

RegionId of_this_thread();
// Returns the one before. Pools heed it only once they expect regions.
RegionId set_for_this_thread(RegionId region);

// For a block that a library keeps for everyone, and so must not sleep with the region that first needed it.
struct Outside {
  const RegionId before = set_for_this_thread(0);
  ~Outside() { set_for_this_thread(before); }
};

// The same as any(), for code that can't spare the time of a call. Read it atomically.
extern bool are_in_use;

}  // namespace regions
}  // namespace vrampool::core
