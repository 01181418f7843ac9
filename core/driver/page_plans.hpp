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

// For a library that copies between devices with the plain call, which fails on mapped pages where one can't
// reach the other. Such devices will use slabs. Throws if one has pages already. Does not start CUDA.
void require_plain_copies();

// Each device's first answer.
class PagePlans {
 public:
  const PagePlan& of(Driver& driver, int device, const std::function<PagePlan()>& probe);

 private:
  std::mutex mutex_;
  std::map<int, PagePlan> plans_;
};

}  // namespace vrampool::core
