// Those who want to hear of every block: recordings, leak checks and the debug mode.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "observe/owners.hpp"
#include "order/lanes.hpp"

namespace vrampool::core {

struct PoolEvent {
  Kind kind;
  int device;
  Address start = 0;
  size_t size = 0;  // as it was asked for
  Owner owner = 0;
  StreamKey stream = 0;
  std::string_view line{};  // the line of Python that asked, if any observer wants it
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
  // `size` is the pool's new total.
  virtual void reserved(const PoolEvent&) noexcept {}
};

}  // namespace vrampool::core
