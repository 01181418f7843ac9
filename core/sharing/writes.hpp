// The work that was queued before each send, which its receivers must follow.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "driver/driver.hpp"

namespace vrampool::core {

class Writes {
 public:
  struct Point {
    int device;
    Event event;
    std::string handle;  // empty if no other process can wait for the event
    bool has_finished() const;
  };
  // The event is not recorded again while this is held.
  using Held = std::shared_ptr<const Point>;

  void record(uint64_t send, int device, Stream stream);
  // Null if the work has finished.
  Held unfinished(uint64_t send);

 private:
  // The driver has only so many, as PyTorch found. They are never destroyed, since receivers keep them open.
  static constexpr size_t kMostShared = 1000;
  static constexpr size_t kFirstSweep = 8;

  std::optional<Point> take_shared(int device);
  void retire(const Point& point);

  std::recursive_mutex mutex_;
  std::map<uint64_t, Held> points_;
  std::multimap<int, Point> spare_;
  size_t shared_count_ = 0, next_sweep_ = kFirstSweep;
};

}  // namespace vrampool::core
