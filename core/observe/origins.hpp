// Where each live block came from, for those made since the observing began.
#pragma once

#include <mutex>
#include <unordered_map>
#include <vector>

#include "observe/observer.hpp"

namespace vrampool::core {

struct Origin {
  Kind kind;
  int device;
  Address start;
  size_t size;
  Owner owner;
  std::string line;
};

class Origins final : public Observer {
 public:
  bool wants_lines() const override { return true; }

  void allocated(const PoolEvent& event) noexcept override {
    std::lock_guard lock(mutex_);
    try {
      live_[event.start] = {event.kind, event.device, event.start,
                            event.size, event.owner,  std::string(event.line)};
    } catch (const std::bad_alloc&) {
      // The block goes unobserved, rather than the program without it.
    }
  }

  void freed(const PoolEvent& event) noexcept override {
    std::lock_guard lock(mutex_);
    live_.erase(event.start);
  }

  std::vector<Origin> all() {
    std::lock_guard lock(mutex_);
    std::vector<Origin> origins;
    for (const auto& [start, origin] : live_) origins.push_back(origin);
    return origins;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<Address, Origin> live_;
};

}  // namespace vrampool::core
