#include "mover/host_pages.hpp"

#include "space/ranges.hpp"

namespace vrampool::core {

StorePtr HostPages::take(size_t size, size_t most) {
  std::unique_lock lock(mutex_);
  std::list<Store>& spares = spares_[size];
  peak_in_use_ = std::max(peak_in_use_, in_use_ + size);
  if (spares.empty()) {
    // Half to spare lets two programs with other sizes of page take turns.
    most = std::min(most, peak_in_use_ + peak_in_use_ / 2);
    release_down_to(most - std::min(most, size));
    std::list<Store> fresh(1);
    auto make_one = [&] { fresh.front() = make(size); };
    if (!fits(make_one)) release_down_to(0), make_one();
    spares.splice(spares.end(), fresh);
    held_ += size;
  }
  taken_.splice(taken_.begin(), spares, spares.begin());
  in_use_ += size;
  auto page = taken_.begin();
  lock.unlock();
  return {&*page, [this, &spares, page, size](const Store*) {
            std::lock_guard held(mutex_);
            spares.splice(spares.end(), taken_, page);
            in_use_ -= size;
          }};
}

// It has addresses of its own too, so that a copy need not wait for a block's.
Store HostPages::make(size_t size) {
  chores_.prepare(3);
  Store page{driver_.uncounted().reserve_addresses(size, kPageSize), std::nullopt};
  bool is_mapped = false;
  try {
    page.handle = driver_->create_host_page(device_, size);
    driver_->map(page.start, size, *page.handle);
    is_mapped = true;
    driver_->open(page.start, size, {&device_, 1});
  } catch (...) {
    release(page, size, is_mapped);
    throw;
  }
  return page;
}

void HostPages::release(const Store& page, size_t size, bool is_mapped) {
  if (is_mapped) chores_.unmap(page.start, size);
  if (page.handle) chores_.release_page(*page.handle);
  chores_.free_addresses(page.start, size);
  chores_.attempt();
}

void HostPages::release_down_to(size_t bytes) {
  chores_.attempt();
  for (auto& [size, spares] : spares_)
    for (; held_ > bytes && !spares.empty(); spares.pop_front(), held_ -= size) {
      chores_.prepare(3);
      release(spares.front(), size, true);
    }
}

void HostPages::release_spares() noexcept try {
  std::lock_guard lock(mutex_);
  if (spares_.empty()) return;  // it never made any, so the device may have no context
  DeviceScope scope(driver_.uncounted(), device_);
  release_down_to(0);
  peak_in_use_ = in_use_;
} catch (const std::exception&) {
  // They go with the next ones.
}

}  // namespace vrampool::core
