// What the process knows of graph captures. A device-wide fence would invalidate an open one, and memory that
// a graph has seen must stay put until the graph is gone.
// Asking a capturing stream for its id or its context can invalidate the capture too, so callers say the
// device.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "order/streams.hpp"

namespace vrampool::core {

struct Capture {
  uint64_t id = 0;
  int device = 0;
  Stream first_stream = 0;
  // Tells when the capture ends, and can't die under us: a stream of our own, joined to it.
  Stream witness = 0;
  std::atomic<bool> graph_is_gone = false;
  // Where the driver's calls are watched, it needs no witness. These two tell whose it is.
  std::thread::id thread;
  uintptr_t context = 0;

  bool is_watched() const { return witness == 0; }
};
using CaptureList = std::vector<std::shared_ptr<Capture>>;

class Captures {
 public:
  explicit Captures(Driver& driver) : driver_(driver) {}

  // False only if no capture is known.
  bool may_be_open() const { return alert_.load(std::memory_order_relaxed); }

  // For the watch on the driver's calls. Each makes the program's own call, while no fence can begin.
  // `begin` says whether it succeeded.
  void begin_watched(Stream stream, int device, uintptr_t context, const std::function<bool()>& begin);
  void end_watched(Stream stream, bool destroys_stream, const std::function<void()>& end);
  void end_watched_in(uintptr_t ended_context);
  // A library that traces a few calls has done so in a moment, and then memory can move again.
  void await_those_of_other_threads();

  // The capture that the stream is in, if any. This is how one gets known that the watch did not see begin.
  std::shared_ptr<Capture> notice(StreamRef stream, int device);
  CaptureList open();
  uint64_t seen_ever() const { return seen_ever_; }

  // Runs the action unless a capture is open, and none that is watched begins meanwhile. Needs a DeviceScope.
  template <class Action>
  bool unless_open(Action action) {
    std::lock_guard lock(mutex_);
    drop_ended();
    if (!open_.empty() || driver_.blocking_stream_is_capturing()) return false;
    action();
    return true;
  }

  // Covers all work on the current device. 0 while a capture is open. Needs a DeviceScope.
  Event record_device_event() {
    Event event = 0;
    unless_open([&] { event = driver_.record_device_event(); });
    return event;
  }

 private:
  void update_alert() { alert_ = !open_.empty(); }
  void drop_ended();

  Driver& driver_;
  std::mutex mutex_;
  std::atomic<bool> alert_ = false;
  std::atomic<uint64_t> seen_ever_ = 0;
  CaptureList open_;
};

}  // namespace vrampool::core
