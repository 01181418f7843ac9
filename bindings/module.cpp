// vrampool._core: the process-wide calls, and how the core's errors reach Python. _core.pyi describes it.
#include "api/torch_hooks.hpp"
#include "base/environment.hpp"
#include "bindings.hpp"
#include "driver/page_plans.hpp"

namespace vrampool::python {
namespace {

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    set_python_error(error);
  }
}

// What the devices turn out to allow.
void bind_machine(nb::module_& module) {
  nb::class_<PageTraits>(module, "PageTraits")
      .def_rw("descriptor", &PageTraits::descriptor)
      .def_rw("rdma", &PageTraits::rdma)
      .def_rw("fabric", &PageTraits::fabric);
  nb::class_<PagePlan>(module, "PagePlan")
      .def_ro("addresses", &PagePlan::addresses)
      .def_ro("traits", &PagePlan::traits)
      .def_ro("refusals", &PagePlan::refusals);
  module.def(
      "plan_pages",
      [](int device) { return PagePlan(process.driver().plan_pages(process.resolve(device), kPageSize)); },
      WithoutGil());
  module.def("require_plain_copies", require_plain_copies);
}

void bind_process(nb::module_& module) {
  module.def("backend", [] { return process.driver().name(); }, WithoutGil());
  module.def("is_simulated", [] { return process.is_simulated(); });
  module.def("check_environment", [] {
    environment::wants_simulated_device();
    environment::wants_slabs();
    environment::wants_guards();
    environment::allows_watch();
    environment::device_limit(0);
    environment::pinned_limit(0);
    Pool::check_overflow(environment::overflow(0));
    environment::neighbours_folder();
  });
  module.def("use_simulated_device", [] { process.use_simulated_device(); });
  module.def("check_cuda_driver", check_cuda_driver);
  module.def("is_forked", [] { return process.is_forked(); });
  module.def("require_driver", [] { process.driver(); });
  module.def("device_count", [] { return process.driver().device_count(); });
  module.def("has_context", [](int device) { return process.driver().has_context(device); });
  module.def("current_device", [] { return process.current_device(); });
  module.def("limit_devices", [](const std::string& text) { process.limit_devices(text); }, WithoutGil());
  module.def("owner", [](const std::string& name) -> int { return process.owners.named(name); });
  module.def(
      "parse_size",
      [](const std::string& text, std::optional<size_t> whole) { return parse_size(text, whole); }, "text"_a,
      "whole"_a.none());
  module.def("format_size", format_size);
  module.def("torch_hooks", [] { return reinterpret_cast<intptr_t>(&torch_hooks()); });

  module.def(
      "device_memory",
      [](int device) {
        DeviceMemory memory = process.device_memory(device);
        return std::pair(memory.free, memory.total);
      },
      WithoutGil());

  module.def("free", [](Address start) {
    if (!process.free(start)) unknown_pointer(start);
  });
  module.def("leave_waiting_to", [](Owner owner) { process.owners.waits_by_itself[owner] = true; });
  module.def(
      "record_stream",
      [](Address inside, std::optional<Stream> stream) {
        return process.record_stream(inside, stream_of(stream), Match::inside);
      },
      "inside"_a, "stream"_a.none());
}

}  // namespace

void set_python_error(const Error& error) {
  // An exception that a provider put off comes first, or it would land in the caller's clean-up.
  if (error.status == VRAMPOOL_OUT_OF_MEMORY && Py_MakePendingCalls() < 0) return;
  const char* name = error.status == VRAMPOOL_OUT_OF_MEMORY  ? "OutOfMemoryError"
                     : error.status == VRAMPOOL_DRIVER_ERROR ? "Error"
                                                             : "BadValue";
  // An owner's name from C need not be UTF-8.
  std::string_view text = error.what();
  nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
  nb::object errors = nb::steal(PyImport_ImportModule(kErrorsModule));
  if (message && errors) PyErr_SetObject(errors.attr(name).ptr(), message.ptr());
}

}  // namespace vrampool::python

NB_MODULE(_core, module) {
  using namespace vrampool::python;
  nb::set_leak_warnings(false);  // exit is silent with blocks still live
  nb::register_exception_translator(translate);
  bind_process(module);
  bind_machine(module);
  bind_pool(module);
  bind_allocation(module);
  bind_streams(module);
  bind_host_memory(module);
  bind_fallback(module);
  bind_sharing(module);
  bind_redirect(module);
  bind_observers(module);
  bind_dlpack(module);
  bind_cupy_hook(module);
  bind_pressure(module);
  bind_task_region(module);
  bind_sleep(module);
  bind_watch(module);
  bind_neighbours(module);
  bind_simulator(module);
}
