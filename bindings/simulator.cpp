// vrampool._core.simulator: the simulated device's controls, for tests.
#include "bindings.hpp"
#include "driver/simulated/simulated_driver.hpp"

namespace vrampool::python {
namespace {

SimulatedDriver& device() {
  if (!process.is_simulated()) refuse("this needs VRAMPOOL_BACKEND=simulated");
  return static_cast<SimulatedDriver&>(process.driver());
}

template <class Result, class... Arguments>
auto control(Result (SimulatedDriver::*method)(Arguments...)) {
  return [method](Arguments... arguments) { return (device().*method)(arguments...); };
}

// As the watch would see it.
template <class... Arguments>
auto work(void (SimulatedDriver::*method)(Arguments...)) {
  return [method](Arguments... arguments) {
    GilReleased released;
    Work awake;
    (device().*method)(arguments...);
  };
}

}  // namespace

void bind_simulator(nb::module_& module) {
  using Report = SimulatedDriver::Report;
  nb::module_ simulator = module.def_submodule("simulator");
  nb::class_<Report>(simulator, "Report")
      .def_ro("violations", &Report::violations)
      .def_ro("host_waits", &Report::host_waits)
      .def_ro("stream_waits", &Report::stream_waits)
      .def_ro("failures", &Report::failures)
      .def_ro("hints", &Report::hints)
      .def_ro("mapped_bytes", &Report::mapped_bytes)
      .def_ro("address_bytes", &Report::address_bytes);
  nb::class_<SimulatedMachine>(simulator, "Machine")
      .def_rw("has_peer_access", &SimulatedMachine::has_peer_access)
      .def_rw("has_pages", &SimulatedMachine::has_pages)
      .def_rw("advertised", &SimulatedMachine::advertised)
      .def_rw("fails_to_create", &SimulatedMachine::fails_to_create)
      .def_rw("fails_to_open", &SimulatedMachine::fails_to_open)
      .def_rw("opens_pages", &SimulatedMachine::opens_pages)
      .def_rw("addresses", &SimulatedMachine::addresses)
      .def_rw("page_cache", &SimulatedMachine::page_cache);
  simulator.def("machine", control(&SimulatedDriver::machine))
      .def("set_machine", control(&SimulatedDriver::set_machine))
      .def("create_context", control(&SimulatedDriver::create_context))
      .def("set_context", control(&SimulatedDriver::set_context))
      .def("destroy_context", control(&SimulatedDriver::destroy_context))
      .def("create_own_stream", control(&SimulatedDriver::create_own_stream));
  simulator.def("report", control(&SimulatedDriver::report))
      .def("set_current_device", control(&SimulatedDriver::set_current_device))
      .def("set_separate_device_addresses", control(&SimulatedDriver::set_separate_device_addresses))
      .def("set_concurrent_managed_access", control(&SimulatedDriver::set_concurrent_managed_access))
      .def("destroy_stream", control(&SimulatedDriver::destroy_stream))
      .def("hold", control(&SimulatedDriver::hold))
      .def("finish_all", control(&SimulatedDriver::finish_all))
      .def("fill", work(&SimulatedDriver::fill))
      .def("plain_copy",
           [](int on_device, Address to, Address from, size_t size) {
             DeviceScope scope(device(), on_device);
             device().copy(to, from, size, kLegacyStream);
           })
      .def("fail_calls", control(&SimulatedDriver::fail_calls))
      .def("begin_capture", work(&SimulatedDriver::begin_capture))
      .def("end_capture", control(&SimulatedDriver::end_capture))
      .def("launch_graph", work(&SimulatedDriver::launch_graph))
      .def("destroy_graph", control(&SimulatedDriver::destroy_graph));
}

}  // namespace vrampool::python
