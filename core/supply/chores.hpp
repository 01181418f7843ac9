// Calls that give memory back, run in order. One that the driver refuses waits, with those after it, for the
// next try: so the books can be settled first, and a passing fault leaks nothing.
#pragma once

#include <vector>

#include "driver/driver.hpp"

namespace vrampool::core {

class Chores {
 public:
  explicit Chores(CountedDriver& driver) : driver_(driver) {}

  // After this, queueing `count` calls can't fail. Call it before the books change.
  void prepare(size_t count) {
    if (size_t wanted = queue_.size() + count; wanted > queue_.capacity()) queue_.reserve(2 * wanted);
  }

  void unmap(Address start, size_t size) { queue_.push_back({Call::unmap, {}, start, size}); }
  void release_page(PageHandle page) { queue_.push_back({Call::release_page, {}, page, 0}); }
  void free_addresses(Address start, size_t size) {
    queue_.push_back({Call::free_addresses, {}, start, size});
  }
  void free_slab(Kind kind, Address start, size_t size) {
    queue_.push_back({Call::free_slab, kind, start, size});
  }

  void finish() {
    for (; done_ < queue_.size(); ++done_) run(queue_[done_]);
    queue_.clear();
    done_ = 0;
  }

  // For when another failure is already on its way to the caller.
  void attempt() {
    ignoring_failure([&] { finish(); });
  }

 private:
  enum class Call { unmap, release_page, free_addresses, free_slab };
  struct Chore {
    Call call;
    Kind kind;
    uint64_t target;
    size_t size;
  };

  void run(const Chore& chore) {
    switch (chore.call) {
      case Call::unmap:
        return driver_->unmap(chore.target, chore.size);
      case Call::release_page:
        return driver_->release_page(chore.target);
      case Call::free_addresses:
        return driver_.uncounted().free_addresses(chore.target, chore.size);
      case Call::free_slab:
        return driver_->free_slab(chore.kind, chore.target, chore.size);
    }
  }

  CountedDriver& driver_;
  std::vector<Chore> queue_;
  size_t done_ = 0;
};

}  // namespace vrampool::core
