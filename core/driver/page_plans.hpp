// Finds out what pages a device can really map. Some systems advertise kinds that then fail.
#pragma once

#include <map>
#include <mutex>

#include "driver/driver.hpp"

namespace vrampool::core {

using PageMaker = std::function<PageHandle(PageTraits)>;

// Creates, maps and opens one page, with fewer traits each time until that works, and leaves nothing behind.
// A full card proves nothing, so then it throws the shortage.
PagePlan probe_pages(Driver& driver, int device, size_t page_size, PageTraits advertised,
                     const PageMaker& make_page);

// Each device's first answer.
class PagePlans {
 public:
  template <class Probe>
  const PagePlan& of(int device, Probe probe) {
    std::lock_guard lock(mutex_);
    auto known = plans_.find(device);
    return (known != plans_.end() ? known : plans_.emplace(device, probe()).first)->second;
  }

 private:
  std::mutex mutex_;
  std::map<int, PagePlan> plans_;
};

}  // namespace vrampool::core
