// Chooses where a block goes: among the free ranges at hand, or else with the supply's help.
#pragma once

#include "supply/supply.hpp"

namespace vrampool::core {

class Placement {
 public:
  Placement(FreeSpace& space, const bool& maps_pages, const PageRules& rules)
      : space_(space), maps_pages_(maps_pages), sizes_(rules) {}

  void note_request(size_t size) {
    bytes_requested_ += size;
    sizes_.note_request(size);
  }
  void note_trim(size_t before, size_t after);

  // Each is null if it finds no room. The first takes constant time.
  Range* take_at_hand(size_t size, Lane& source);
  // Needs a DeviceScope.
  Range* take_from_supply(Supply& supply, size_t size, Lane& source, size_t in_use, const Means& means);

 private:
  Range* page_at_hand(Lane& lane);

  FreeSpace& space_;
  const bool& maps_pages_;  // which the device's probe may withdraw
  PageSizes sizes_;
  uint64_t bytes_requested_ = 0;
  size_t high_water_ = 0;  // of bytes in use, since the last trim
};

}  // namespace vrampool::core
