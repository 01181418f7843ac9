// Tells which frees are safe from all queued work. One fence covers every earlier free, on every stream of
// every device in use, and needs no stream to be alive. Another stream gets a freed block only after one,
// since PyTorch programs count on that.
#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "order/captures.hpp"
#include "space/ranges.hpp"

namespace vrampool::core {

struct Fence {
  Epoch epoch;
  std::vector<OwnedEvent> events;  // one per device

  void wait_on_host(Driver& driver) const {
    for (const OwnedEvent& event : events) driver.wait_on_host(event);
  }
};

// Waits for the work queued on every device. False, with no wait, while a capture is open. Needs a
// DeviceScope.
bool await_queued_work(Driver& driver, Captures& captures);

// Every call but now() and finished() needs a DeviceScope.
class Fences {
 public:
  Fences(Driver& driver, Captures& captures) : driver_(driver), captures_(captures) {}

  Epoch now() const { return now_; }
  Epoch finished() const { return finished_; }

  // Closes the current epoch. Null while a capture is open.
  std::shared_ptr<const Fence> record();
  // Brings finished() up to date, without waiting.
  void poll();
  // For a fence that was waited for, which a later one may have displaced meanwhile.
  void note_finished(Epoch epoch) { finished_ = std::max(finished_, epoch); }
  // For a device that is known to have no work left.
  void note_standstill() { finished_ = now_++; }

 private:
  // A stream that never ends must not make events pile up.
  static constexpr size_t kMostInFlight = 16;

  Driver& driver_;
  Captures& captures_;
  Epoch now_ = 1, finished_ = 0;
  std::deque<std::shared_ptr<const Fence>> in_flight_;
};

}  // namespace vrampool::core
