// Those who want to hear of every block: recordings, leak checks and the debug mode.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "observe/ledger.hpp"
#include "observe/owners.hpp"
#include "observe/region_names.hpp"
#include "order/streams.hpp"

namespace vrampool::core {

struct PoolEvent {
  Kind kind;
  int device;
  Address start = 0;
  size_t size = 0;  // as it was asked for
  Owner owner = 0;
  StreamKey stream = 0;
  std::string_view line{};  // the line of Python that asked, if any observer wants it
  RegionId region = 0;
  Paging paging{};
};

// Pools call these under their own locks, from any thread. None may throw or call a pool.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual bool wants_lines() const = 0;
  virtual void allocated(const PoolEvent& event) noexcept = 0;
  virtual void freed(const PoolEvent& event) noexcept = 0;
  // A block that was live before the observing began.
  virtual void found(const PoolEvent&) noexcept {}
  virtual void failed(const PoolEvent&) noexcept {}
  // A live block has left the card, or come back.
  virtual void slept(const PoolEvent&) noexcept {}
  virtual void woke(const PoolEvent&) noexcept {}
  // `size` is the pool's new total.
  virtual void reserved(const PoolEvent&) noexcept {}
  // `paging` is what has been added to the pool's totals.
  virtual void paged(const PoolEvent&) noexcept {}
};

// Those of one pool, under its lock.
class Observers {
 public:
  bool any() const { return !all_.empty(); }
  // Needs no lock.
  bool want_lines() const { return want_lines_; }

  void add(Observer& observer) {
    all_.push_back(&observer);
    want_lines_ = want_lines_ || observer.wants_lines();
  }
  void remove(Observer& observer) {
    std::erase(all_, &observer);
    want_lines_ = std::ranges::any_of(all_, &Observer::wants_lines);
  }
  void tell(void (Observer::*news)(const PoolEvent&) noexcept, const PoolEvent& event) const {
    for (Observer* observer : all_) (observer->*news)(event);
  }

 private:
  std::vector<Observer*> all_;
  std::atomic<bool> want_lines_ = false;
};

}  // namespace vrampool::core
