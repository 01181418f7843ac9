// VRAMPOOL_DEBUG: guard bytes on both sides of a block, and poison in new and freed ones.
#pragma once

#include <mutex>
#include <unordered_map>

#include "observe/origins.hpp"
#include "order/fences.hpp"

namespace vrampool::core {

// Every call needs a DeviceScope, and runs outside the pool's lock.
class Guards {
 public:
  // Before each block, and after its size rounded up.
  static constexpr size_t kWidth = kAlignment;

  Guards(Driver& driver, Captures& captures, const Owners& owners)
      : driver_(driver), captures_(captures), owners_(owners) {}

  void arm(Origin block, StreamRef stream);
  // Waits for all queued work, and reports damage on stderr. Does nothing while a capture is open.
  void check(Address start, bool poison);

  // For a block whose guards are off the card, or lost. Needs no scope, and may run under the lock.
  void forget(Address start);

  // The report of this thread's last check that found damage, once.
  static std::string take_report();

 private:
  Stream own_stream();
  void fill(Kind kind, Address start, size_t size, uint8_t value, Stream stream);
  std::vector<uint8_t> read(Kind kind, Address start, size_t size);
  void report(const Origin& block, ptrdiff_t first, ptrdiff_t last);

  Driver& driver_;
  Captures& captures_;
  const Owners& owners_;
  std::mutex mutex_;
  Stream stream_ = 0;
  std::unordered_map<Address, Origin> armed_;
};

}  // namespace vrampool::core
