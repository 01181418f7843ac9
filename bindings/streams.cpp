// Streams, events, copies and captures, for the Python side to order its own work with.
#include "bindings.hpp"

namespace vrampool::python {
namespace {

bool meets_capture(Driver& driver, Stream stream) {
  return stream <= kLegacyStream ? driver.blocking_stream_is_capturing() : driver.is_capturing(stream);
}

[[noreturn]] void refuse_wait() {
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
    else if (!meets_capture(driver, *stream))
      event = driver.record_event(*stream);
    if (!event) refuse_wait();
    return event;
  }

  int device_;
  Event event_;
};

}  // namespace

void bind_streams(nb::module_& module) {
  nb::class_<Mark>(module, "Mark")
      .def(nb::init<int, std::optional<Stream>>(), "device"_a, "stream"_a.none())
      .def("has_finished", &Mark::has_finished)
      .def("wait_on_host", &Mark::wait_on_host, WithoutGil())
      .def("wait_on_stream", &Mark::wait_on_stream);

  // On every device in use, since any of them may be copying to or from another's memory.
  module.def(
      "await_queued_work",
      [](int device) {
        DeviceScope scope(process.driver(), device);
        if (!await_queued_work(process.driver(), process.captures())) refuse_wait();
      },
      WithoutGil());

  module.def("create_stream", [](int device) {
    DeviceScope scope(process.driver(), device);
    return process.driver().create_stream();
  });
  module.def("is_capturing",
             [](Stream stream) { return stream > kLegacyStream && process.driver().is_capturing(stream); });
  module.def("order_streams", [](int device, Stream leader, Stream follower) {
    DeviceScope scope(process.driver(), device);
    order_streams(process.driver(), leader, follower);
  });
  module.def(
      "copy",
      [](int device, Address to, Address from, size_t size, Stream stream) {
        DeviceScope scope(process.driver(), device);
        process.driver().copy(to, from, size, stream);
      },
      WithoutGil());

  // One call, so that Ctrl-C can't leave a copy in flight to memory that Python then frees.
  module.def(
      "copy_and_wait",
      [](int device, Address to, Address from, size_t size, Stream stream) {
        Driver& driver = process.driver();
        DeviceScope scope(driver, device);
        driver.copy(to, from, size, stream);
        driver.synchronize(stream);
      },
      WithoutGil());

  // For after a failure, when no event may be had. It does nothing where it would invalidate a capture.
  module.def(
      "synchronize",
      [](int device, Stream stream) {
        Driver& driver = process.driver();
        DeviceScope scope(driver, device);
        if (!meets_capture(driver, stream)) driver.synchronize(stream);
      },
      WithoutGil());

  // The graphs whose captures are open now.
  struct Graphs {
    CaptureList captures = process.captures().open();
  };
  nb::class_<Graphs>(module, "Graphs").def(nb::init<>()).def("are_gone", [](const Graphs& graphs) {
    return std::ranges::all_of(graphs.captures,
                               [](const auto& capture) { return capture->graph_is_gone.load(); });
  });
  module.def("has_seen_a_capture", [] { return process.has_driver() && process.captures().has_seen_any(); });
  module.def("capture_is_open", [] { return process.capture_is_open(); });
  module.def("announce_capture",
             [](Stream stream) { process.announce_capture(stream_of(stream), process.current_device()); });
  module.def("notice_capture",
             [](Stream stream) { process.captures().notice(stream_of(stream), process.current_device()); });
  module.def("withdraw_capture", [](Stream stream) { process.captures().withdraw(stream); });
}

}  // namespace vrampool::python
