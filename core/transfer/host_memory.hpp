// Page-locking a program's own memory, and hints for managed memory.
#pragma once

#include "process/process.hpp"

namespace vrampool::core {

// Hints are dropped where the device takes none, as they change no result.
template <class Hint>
void give_hint(int device, int location, Hint hint) {
  Driver& driver = process.driver();
  DeviceScope scope(driver, device);
  if (driver.has_concurrent_managed_access(device) &&
      (location == kHost || driver.has_concurrent_managed_access(location)))
    hint(driver);
}

// Native, so that Ctrl-C can't come between the driver's call and the note of it.
class PageLock {
 public:
  PageLock(int device, Address start, size_t size) : device_(device), start_(start), size_(size) {}

  bool is_locked() const { return is_locked_; }

  void lock() {
    DeviceScope scope(process.driver(), device_);
    process.driver().lock_pages(start_, size_);
    is_locked_ = true;
  }

  // Waits for the work that may use the pages. Does nothing while a capture is open.
  void unlock() {
    if (!is_locked_) return;
    Driver& driver = process.driver();
    DeviceScope scope(driver, device_);
    if (!await_queued_work(driver, process.captures())) return;
    is_locked_ = !process.captures().unless_open([&] { driver.unlock_pages(start_); });
  }

 private:
  int device_;
  Address start_;
  size_t size_;
  bool is_locked_ = false;
};

}  // namespace vrampool::core
