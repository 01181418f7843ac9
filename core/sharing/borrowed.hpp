// The receiver's end of sharing device memory with another process.
#pragma once

#include "process/process.hpp"

namespace vrampool::core {

// For where there is nobody to tell of a failure. In a forked child it does nothing.
template <class Calls>
void attempt_on(int device, Calls calls) noexcept {
  try {
    DeviceScope scope(process.driver(), device);
    calls(process.driver());
  } catch (const std::exception&) {
  }
}

// Whoever drops one of these two has waited for the work that uses it.
class BorrowedPages {
 public:
  BorrowedPages(int device, size_t pages) : device_(process.resolve(device)), size_(pages * kPageSize) {
    DeviceScope scope(process.driver(), device_);
    start = process.driver().reserve_addresses(size_, kPageSize);
  }
  BorrowedPages(const BorrowedPages&) = delete;
  ~BorrowedPages() {
    attempt_on(device_, [&](Driver& driver) {
      if (mapped_ > 0) driver.unmap(start, mapped_);
      driver.free_addresses(start, size_);
    });
  }

  void add(int descriptor) {
    if (mapped_ == size_) refuse("the sender sent more pages than it announced");
    Driver& driver = process.driver();
    DeviceScope scope(driver, device_);
    PageHandle page = driver.import_page(descriptor, kPageSize);
    try {
      driver.map(start + mapped_, kPageSize, page);
    } catch (...) {
      driver.release_page(page);
      throw;
    }
    mapped_ += kPageSize;
    driver.release_page(page);  // the mapping keeps it
    if (mapped_ < size_) return;
    driver.open(start, size_, {&device_, 1});
    // Enabling peer access does not cover mapped pages. As with the pools, a refusal concerns nobody yet.
    for (int peer = 0; peer < driver.device_count(); ++peer)
      if (peer != device_ && driver.can_reach(peer, device_))
        attempt_on(device_, [&](Driver&) { driver.open(start, size_, {&peer, 1}); });
  }

  Address start;

 private:
  int device_;
  size_t size_, mapped_ = 0;
};

class BorrowedSlab {
 public:
  BorrowedSlab(int device, const std::string& handle) : device_(process.resolve(device)) {
    DeviceScope scope(process.driver(), device_);
    start = process.driver().import_slab(handle);
  }
  BorrowedSlab(const BorrowedSlab&) = delete;
  ~BorrowedSlab() {
    attempt_on(device_, [&](Driver& driver) { driver.close_imported_slab(start); });
  }

  Address start;

 private:
  int device_;
};

}  // namespace vrampool::core
