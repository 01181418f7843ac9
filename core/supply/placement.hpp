// Chooses where a block goes: among the free ranges at hand, or else with the supply's help.
#pragma once

#include "supply/supply.hpp"

namespace vrampool::core {

class Placement {
 public:
  Placement(FreeSpace& space, const bool& maps_pages, const PageRules& rules)
      : space_(space), maps_pages_(maps_pages), sizes_(rules) {}

  void note_request(size_t size) {
    if (size <= kLargestSmall) return;
    requested_since_peak_ += size;
    sizes_.note_request(size);
    budget_.note_request(size);
  }
  void note_placed(const Range& block) {
    if (sizes_.zone_for(block.size) == kCoarse) return;
    fine_high_water_ = std::max(fine_high_water_, fine_in_use_ += block.size);
    borrowers_ += block.zone == kCoarse;
  }
  void note_freed(const Range& block) {
    if (sizes_.zone_for(block.size) == kCoarse) return;
    fine_in_use_ -= block.size;
    borrowers_ -= block.zone == kCoarse;
  }
  void note_trim(size_t before, size_t after);

  // Each is null if it finds no room. The first takes constant time.
  Range* take_at_hand(size_t size, Lane& source);
  // Needs a DeviceScope.
  Range* take_from_supply(Supply& supply, size_t size, Lane& source, size_t in_use, const Means& means);

 private:
  // Whether a block of the fine zone may use large pages. That fills what would be wasted, but pins a page
  // for as long as the block lives. So only a few may, and not those that are piling up.
  bool may_borrow(size_t size) const {
    constexpr size_t kMostBorrowers = 48;
    return borrowers_ < kMostBorrowers && fine_in_use_ + size <= fine_high_water_;
  }
  Range* page_at_hand(Lane& lane);
  Range* closest_fit(size_t size, Lane& source, Zone zone);

  FreeSpace& space_;
  const bool& maps_pages_;  // which the device's probe may withdraw
  PageSizes sizes_;
  StitchBudget budget_;
  size_t high_water_ = 0;  // of bytes in use, since the last trim
  uint64_t requested_since_peak_ = 0;
  size_t fine_in_use_ = 0, fine_high_water_ = 0, borrowers_ = 0;
};

}  // namespace vrampool::core
