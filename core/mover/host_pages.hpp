// Pages of host memory that can be mapped in the place of one device's. Making one takes ten times as long as
// filling it, so those that come back are kept as spares.
#pragma once

#include <list>
#include <map>
#include <mutex>

#include "supply/chores.hpp"
#include "supply/page.hpp"

namespace vrampool::core {

// Any thread may call it, under a pool's lock too.
class HostPages {
 public:
  HostPages(Driver& driver, int device) : driver_(driver), device_(device) {}

  // Spares of other sizes go rather than let it hold more than `most`. Needs a DeviceScope.
  StorePtr take(size_t size, size_t most = SIZE_MAX);
  void release_spares() noexcept;
  size_t held() const { return held_; }
  size_t in_use() const { return in_use_; }
  size_t spare() const { return held_ - std::min<size_t>(held_, in_use_); }

 private:
  Store make(size_t size);
  void release_down_to(size_t bytes);
  void release(const Store& page, size_t size, bool is_mapped);

  CountedDriver driver_;
  const int device_;
  std::mutex mutex_;
  Chores chores_{driver_};
  std::map<size_t, std::list<Store>> spares_;  // by size
  std::list<Store> taken_;
  std::atomic<size_t> held_ = 0, in_use_ = 0;
  size_t peak_in_use_ = 0;
};

}  // namespace vrampool::core
