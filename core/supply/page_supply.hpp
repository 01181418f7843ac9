// The policy over mapped pages: when to grow, when to stitch, and when to remake large pages as small ones.
#pragma once

#include <numeric>

#include "supply/aliases.hpp"
#include "supply/supply.hpp"

namespace vrampool::core {

class PageSupply final : public Supply {
 public:
  PageSupply(CountedDriver& driver, FreeSpace& space, int device)
      : driver_(driver), space_(space), pages_(driver, space, device) {}

  size_t reserved() const override { return pages_.bytes().on_card; }
  size_t overflow() const override { return pages_.bytes().overflow; }
  Range* reuse(const Need& need) override;
  Range* obtain(const Need& need) override;
  bool grow(size_t bytes, size_t room) override { return grow(round_up(bytes, kPageSize), room, kFine, {}); }
  void shrink(size_t target, size_t floor) override;
  void take_apart(Range* block, Lane& lane, Epoch now) override { aliases_.take_apart(block, lane, now); }
  bool wants_tidying() const override { return aliases_.wants_tidying(); }
  void tidy(Epoch finished, Epoch now, bool graphs_hold_memory) override;
  void open_to(int device) override;
  std::vector<PageRef> pages_under(Address start, size_t size, PageListener listener) override;
  bool has_address(Address address) const { return pages_.is_home(address) || aliases_.has_address(address); }
  // All its addresses lie within these.
  Span bounds() const {
    return std::accumulate(pages_.homes().begin(), pages_.homes().end(), aliases_.bounds(), around);
  }

  Pages& pages() { return pages_; }
  Aliases& aliases() { return aliases_; }
  // Takes the lane's whole pages that are off the card out of the books. Work may still touch mapped ones,
  // unless it is the clean lane.
  void release_off_card(Lane& lane);

 private:
  Range* obtain_on_blank_pages(const Need& need);
  void release(const Holes& pages);
  Range* reuse(const Need& need, Reach reach);
  Range* obtain(const Need& need, Reach reach);
  size_t shortfall_of(const Need& need, const Holes& holes) const;
  bool has_coarse_memory(Lane& lane);
  bool remake(const Need& need, size_t bytes);
  Cut cut_for(const Need& need) const;
  std::optional<Pages::Growth> plan(const Need& need, const Holes& holes);
  Range* grow_in_place(const Need& need, Pages::Growth growth);
  Range* stitch(const Need& need, Reach reach, size_t shortfall);
  bool grow(size_t bytes, size_t room, Zone zone, Cut cut);
  bool has_room_for(size_t bytes, size_t room);
  size_t give_back(size_t bytes, Zone finest, size_t most_holes);

  CountedDriver& driver_;
  FreeSpace& space_;
  Pages pages_;
  Aliases aliases_{driver_, space_, pages_};
};

}  // namespace vrampool::core
