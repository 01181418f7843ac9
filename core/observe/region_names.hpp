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

}  // namespace regions
}  // namespace vrampool::core
