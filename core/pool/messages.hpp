// What a pool says when it refuses: what was asked, what stood in the way, and what to do next.
#pragma once

#include <optional>

#include "pool/budget.hpp"

namespace vrampool::core {

struct Shortage {
  size_t size;
  std::optional<Owner> owner;  // none if reserve() asked
  size_t pending;
  size_t growth_step;
  std::optional<DeviceMemory> card;  // none for pinned memory
  std::string causes = {};           // such as what the neighbours hold, in whole sentences
};

constexpr const char* kSlabsCannot =
    "it is on slabs, which can't keep their addresses off the card. `vrampool doctor` says why";

std::string title_of(const PoolSetting& setting);
std::string describe(const Shortage& shortage, const PoolSetting& setting, const Budget& budget);
std::string describe_no_room_to_return(size_t bytes, DeviceMemory card, const PoolSetting& setting,
                                       const Budget& budget);

}  // namespace vrampool::core
