// A part of a pool with addresses and pages of its own. Blocks in no region have one, and regions take turns
// at the others. So those that are filled side by side share no page, and thousands cost no more than a few.
#pragma once

#include "observe/region_names.hpp"
#include "pool/reclaimer.hpp"

namespace vrampool::core {

struct Heap {
  static constexpr int kForRegions = 15;
  static int number_for(RegionId region) { return region ? 1 + (region - 1) % kForRegions : 0; }

  Heap(const PoolSetting& setting, BlockTable& blocks, int its_number)
      : fences(setting.driver, setting.captures),
        arena(setting, blocks, fences),
        reclaimer(setting, fences, arena),
        number(its_number) {}

  bool has_any_away() { return asleep > 0 || arena.page_bytes().off_card() > 0; }

  Fences fences;
  Arena arena;
  Reclaimer reclaimer;
  const int number;
  size_t in_use = 0;  // kept only for those of regions
  size_t asleep = 0;
  std::unique_ptr<Heap> next;
};

}  // namespace vrampool::core
