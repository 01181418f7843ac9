// The policy over mapped pages: when to grow, and when to stitch.
#pragma once

#include "supply/aliases.hpp"
#include "supply/supply.hpp"

namespace vrampool::core {

class PageSupply final : public Supply {
 public:
  PageSupply(CountedDriver& driver, FreeSpace& space, int device)
      : driver_(driver), space_(space), pages_(driver, space, device), aliases_(driver, space, pages_) {}

  size_t reserved() const override { return pages_.count() * kPageSize; }
  Range* reuse(const Need& need) override;
  Range* obtain(const Need& need) override;
  bool grow(size_t bytes, size_t room) override;
  void shrink(size_t target, size_t floor) override;
  void take_apart(Range* block, Lane& lane, Epoch now) override { aliases_.take_apart(block, lane, now); }
  bool wants_tidying() const override { return aliases_.is_overfull(); }
  void tidy(Epoch finished, Epoch now, bool graphs_hold_memory) override;
  void open_to(int device) override;
  std::vector<PageRef> pages_under(Address start, size_t size, PageListener listener) override;

 private:
  bool has_room_for(size_t pages, size_t room);
  Range* grow_in_place(const Need& need, Pages::Growth growth);
  Range* stitch(const Need& need, size_t shortfall);
  void give_back(size_t pages);

  CountedDriver& driver_;
  FreeSpace& space_;
  Pages pages_;
  Aliases aliases_;
};

}  // namespace vrampool::core
