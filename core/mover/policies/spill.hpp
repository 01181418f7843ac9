// One block that is known to be idle leaves the card, as a closed persistent variable does under pressure.
#pragma once

#include "mover/policies/pager.hpp"

namespace vrampool::core {

// Only the pages that a block has to itself go. Else new blocks would land beside it, and bring it back.
inline PageList pages_to_spill(const Mover& mover, std::optional<BlockAt> block) {
  if (!block || !block->range->is_awake() || mover.reason_to_stay(*block) ||
      !block->pool->setting().is_watched)
    return {};
  return only(mover.own_pages(*block), is_on_card);
}

inline size_t spillable_bytes(Residency& residency, Address start) {
  Mover mover(residency);
  return bytes_of(pages_to_spill(mover, mover.live_block_at(start)));
}

// False if nothing has left, as when the GPU's work goes on for longer than a shortage should wait.
inline bool spill(Residency& residency, Address start, Seconds timeout) {
  bool has_left = false;
  at_standstill(residency, after(timeout), nullptr, [&] {
    Mover mover(residency);
    mover.note_standstill();
    std::optional<BlockAt> block = mover.live_block_at(start);
    PageList pages = pages_to_spill(mover, block);
    if (pages.empty()) return;
    mover.require_room_on_host(bytes_of(pages), mover.spare_host_pages());
    mover.put_to_sleep(pages, nullptr, [&] {
      block->range->sleeps_alone = has_left = true;
      mover.count_as(*block, Range::Rest::asleep);
    });
  });
  return has_left;
}

// Unlike mere use, it tries every remedy for room. False if it found none: the block is then used where it
// lies.
inline bool unspill(Residency& residency, Pager& pager, Pool& pool, Address start) {
  auto bytes_off_card = [&] {
    Mover mover(residency);
    std::optional<BlockAt> block = mover.live_block_at(start);
    return block ? bytes_of(off_card(mover.pages_of({*block}))) : 0;
  };
  pool.make_room([bytes = bytes_off_card()] { return bytes; }, pool.appeal().get());
  pager.as_work([&] { pager.prepare([&](Names& names) { names.add(start); }, true); });
  return bytes_off_card() == 0;
}

}  // namespace vrampool::core
