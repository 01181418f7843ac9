// Memory as plain allocations of the driver. No block spans two slabs, and only a wholly free one goes back.
#pragma once

#include "order/captures.hpp"
#include "supply/chores.hpp"
#include "supply/supply.hpp"

namespace vrampool::core {

class SlabSupply final : public Supply {
 public:
  static constexpr size_t kGranule = 2 * kMiB;

  SlabSupply(CountedDriver& driver, Captures& captures, FreeSpace& space, Kind kind)
      : driver_(driver), captures_(captures), space_(space), kind_(kind) {}

  size_t reserved() const override { return reserved_; }
  Range* reuse(const Need& need) override {
    return space_.search(need.lane, {kFine, need.size, Reach::kAll},
                         [&](const Holes& holes) { return space_.carve_best(holes, need.size); });
  }
  Range* obtain(const Need& need) override;
  bool grow(size_t bytes, size_t room) override;
  // One that the caller has had from the driver.
  void adopt(Span slab);
  void shrink(size_t target, size_t floor) override;
  size_t freeable_with_wait(size_t floor) override;

 private:
  std::vector<Range*> free_slabs();

  CountedDriver& driver_;
  Captures& captures_;
  FreeSpace& space_;
  const Kind kind_;
  size_t reserved_ = 0;
  Chores chores_{driver_};
};

}  // namespace vrampool::core
