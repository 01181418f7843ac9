// Where libraries deal with the driver behind the pool's back: its default pool, and legacy IPC.
#include "bindings.hpp"

namespace vrampool::python {
namespace {

std::atomic<uint64_t> trimmed_when_short = 0;  // a bit per device

// False if a capture or, without `wait`, unfinished work was in the way.
bool trim_default_pool(int device, bool wait) {
  Driver& driver = process.driver();
  DeviceScope scope(driver, process.resolve(device));
  auto [reserved, in_use] = driver.default_pool_usage(device);
  if (reserved <= in_use) return true;

  // The long wait is made on an event, since the trim itself keeps every pool from fencing.
  OwnedEvent queued_work(driver, process.captures().record_device_event());
  if (!queued_work || !(wait || driver.has_finished(queued_work))) return false;
  driver.wait_on_host(queued_work);
  return process.captures().unless_open([&] { driver.trim_default_pool(device); });
}

// Native, because PyTorch and C++ code run short on threads that do not hold the GIL.
void relieve_from_default_pools() {
  std::optional<GilReleased> released;
  if (Py_IsInitialized() && PyGILState_Check()) released.emplace();
  for (int device = 0; device < Process::kMostDevices; ++device) {
    try {
      if (trimmed_when_short >> device & 1) trim_default_pool(device, true);
    } catch (const std::exception&) {
      // The pool is about to try again, and reports what stands in its way.
    }
  }
}

}  // namespace

void bind_driver_memory(nb::module_& module) {
  module.def("is_on_mapped_pages", [](Address inside) {
    auto found = process.find(inside, Match::inside);
    return found && found->pool->setting().maps_pages;
  });
  module.def(
      "default_pool_usage",
      [](int device) {
        DeviceScope scope(process.driver(), process.resolve(device));
        DefaultPoolUsage usage = process.driver().default_pool_usage(device);
        return std::pair(usage.reserved, usage.in_use);
      },
      WithoutGil());
  module.def("trim_default_pool", trim_default_pool, "device"_a, "wait"_a, WithoutGil());
  module.def("trim_default_pool_when_short", [](int device) {
    trimmed_when_short |= uint64_t{1} << process.resolve(device);
    process.add_relief(relieve_from_default_pools);
  });
}

}  // namespace vrampool::python
