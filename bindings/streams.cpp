// Streams, events, copies and captures, for the Python side to order its own work with.
#include "bindings.hpp"
#include "process/mark.hpp"
#include "transfer/access_order.hpp"
#include "transfer/copy.hpp"

namespace vrampool::python {
void bind_streams(nb::module_& module) {
  nb::class_<Mark>(module, "Mark")
      .def(nb::init<int, std::optional<Stream>>(), "device"_a, "stream"_a.none())
      .def("has_finished", &Mark::has_finished)
      .def("wait_on_host", &Mark::wait_on_host, WithoutGil())
      .def("wait_on_stream", &Mark::wait_on_stream);

  nb::class_<AccessOrder>(module, "AccessOrder")
      .def(nb::init<int>())
      .def(
          "begin",
          [](AccessOrder& order, std::optional<Stream> stream, bool writes) {
            order.begin(stream_of(stream), writes, wait_without_gil);
          },
          "stream"_a.none(), "writes"_a)
      .def(
          "end",
          [](AccessOrder& order, std::optional<Stream> stream, bool wrote) {
            order.end(stream_of(stream), wrote);
          },
          "stream"_a.none(), "wrote"_a);

  // On every device in use, since any of them may be copying to or from another's memory.
  module.def(
      "await_queued_work",
      [](int device) {
        DeviceScope scope(process.driver(), device);
        if (!await_queued_work(process.driver(), process.captures())) refuse_wait();
      },
      WithoutGil());

  // Unlike the runtime's cudaSetDevice, it leaves the thread as it was without making it a context.
  module.def("call_on_device", [](int device, nb::handle function) {
    DeviceScope scope(process.driver(), device);
    call_python(function, nullptr);
  });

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
  module.def("copy", [](int device, Address to, Address from, size_t size, Stream stream) {
    wait_without_gil([&] { copy_anywhere(device, to, from, size, stream); });
  });

  // One call, so that Ctrl-C can't leave a copy in flight to memory that Python then frees.
  module.def("copy_and_wait", [](int device, Address to, Address from, size_t size, Stream stream) {
    wait_without_gil([&] {
      copy_anywhere(device, to, from, size, stream);
      DeviceScope scope(process.driver(), device);
      process.driver().synchronize(stream);
    });
  });

  // For after a failure, when no event may be had. It does nothing where it would invalidate a capture.
  module.def(
      "synchronize",
      [](int device, Stream stream) {
        Driver& driver = process.driver();
        DeviceScope scope(driver, device);
        if (!meets_capture(stream, driver)) driver.synchronize(stream);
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
  module.def("capture_is_open", [] { return process.capture_is_open(); });
}

}  // namespace vrampool::python
