// The policy over mapped pages: when to grow, when to stitch, and when to remake large pages as small ones.
#pragma once

#include "supply/aliases.hpp"
#include "supply/supply.hpp"

namespace vrampool::core {

class PageSupply final : public Supply {
 public:
  PageSupply(CountedDriver& driver, FreeSpace& space, int device)
      : driver_(driver), space_(space), pages_(driver, space, device) {}

  size_t reserved() const override { return pages_.bytes(); }
  size_t overflow() const override { return pages_.host_bytes(); }
  Range* reuse(const Need& need) override;
  Range* obtain(const Need& need) override;
  bool grow(size_t bytes, size_t room) override { return grow(round_up(bytes, kPageSize), room, 0, {}); }
  void shrink(size_t target, size_t floor) override;
  void take_apart(Range* block, Lane& lane, Epoch now) override { aliases_.take_apart(block, lane, now); }
  bool wants_tidying() const override { return aliases_.wants_tidying(); }
  void tidy(Epoch finished, Epoch now, bool graphs_hold_memory) override;
  void open_to(int device) override;
  std::vector<PageRef> pages_under(Address start, size_t size, PageListener listener) override;
  bool has_address(Address address) const { return pages_.is_home(address) || aliases_.has_address(address); }

  // Pages that leave the card, and come back at the same addresses: vacating.cpp. Lists of them are in order.

  // Those that are not vacated, and not wholly clean, but for the ones that these blocks touch.
  std::vector<Span> pages_in_use(std::span<const Range* const> spared);
  // Those that the block has to itself.
  std::vector<Span> own_pages(const Range* block) const;
  size_t page_count() const { return pages_.count(); }
  bool has_page(Address start) const { return pages_.has_page(start); }
  bool is_vacated(Address page) const { return pages_.is_vacated(page); }
  bool is_in_host_zone(Address page) const { return pages_.is_in_host_zone(page); }
  bool has_host_zone() const { return pages_.has_host_zone(); }
  // Both are all or none, and pass over the pages that are so already.
  void vacate(std::span<const Span> pages);
  void refill(std::span<const Span> pages, size_t room, size_t host_room);
  // Takes the whole pages of a lane off the books, vacated or not. No work may be left on them.
  void release_all(Lane& lane);
  bool lies_on_strays(const Range* block) const;
  // Those that are clean. False if none are left.
  bool release_strays();
  void drop_idle_aliases(Epoch finished) { aliases_.evict_all(finished); }

 private:
  // overflow.cpp
  Range* overflow(const Need& need, size_t host_room);
  Range* take_with_least_of_host(const Need& need);
  void release_overflow();

  std::vector<Span> runs_of(std::span<const Span> pages, bool vacated) const;
  void release(const Holes& pages);
  Range* reuse(const Need& need, Reach reach);
  Range* obtain(const Need& need, Reach reach);
  size_t shortfall_of(const Need& need, const Holes& holes) const;
  bool has_coarser_memory(const Need& need);
  bool may_grow_beside(const Need& need, size_t bytes);
  bool remake(const Need& need, size_t bytes);
  Cut cut_for(const Need& need, Zone zone) const;
  Zone growth_zone(const Need& need) const;
  std::optional<Pages::Growth> plan(const Need& need, const Holes& holes);
  Range* grow_in_place(const Need& need, Pages::Growth growth);
  Range* stitch(const Need& need, Reach reach, size_t shortfall);
  bool grow(size_t bytes, size_t room, Zone zone, Cut cut);
  bool has_room_for(size_t bytes, size_t room);
  size_t give_back(size_t bytes, Zone finest, size_t most_holes);

  CountedDriver& driver_;
  FreeSpace& space_;
  Pages pages_;
  StitchBudget budget_;
  Aliases aliases_{driver_, space_, pages_, budget_};
  size_t grown_beside_ = 0;  // free pages that were too large, since the last trim
};

}  // namespace vrampool::core
