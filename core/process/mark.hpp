// Waiting for the GPU's work, which is refused where it would invalidate a capture.
#pragma once

#include "process/process.hpp"

namespace vrampool::core {

[[noreturn]] inline void refuse_wait() {
  throw Error(VRAMPOOL_DRIVER_ERROR, "can't wait for the GPU while a graph is being captured");
}

// A point in one stream's work, or in all of a device's.
class Mark {
 public:
  Mark(int device, std::optional<Stream> stream) : device_(device), event_(record(device, stream)) {}
  Mark(const Mark&) = delete;
  ~Mark() {
    if (process.has_driver()) process.driver().destroy_event(event_);
  }

  bool has_finished() const {
    DeviceScope scope(process.driver(), device_);
    return process.driver().has_finished(event_);
  }
  void wait_on_host() const {
    DeviceScope scope(process.driver(), device_);
    process.driver().wait_on_host(event_);
  }
  void wait_on_stream(int device, Stream stream) const {
    DeviceScope scope(process.driver(), device);
    process.driver().wait_on_stream(stream, event_);
  }

 private:
  static Event record(int device, std::optional<Stream> stream) {
    Driver& driver = process.driver();
    DeviceScope scope(driver, device);
    Event event = 0;
    if (!stream)
      event = process.captures().record_device_event();
    else if (!meets_capture(*stream, driver))
      event = driver.record_event(*stream);
    if (!event) refuse_wait();
    return event;
  }

  int device_;
  Event event_;
};

}  // namespace vrampool::core
