// vrampool._core: the process-wide calls, and how the core's errors reach Python. _core.pyi describes it.
#include <sys/syscall.h>

#include "base/environment.hpp"
#include "bindings.hpp"

namespace vrampool::python {
namespace {

// At the main thread's next step in Python. False if Python has no room to note it.
bool raise_soon(nb::handle exception) {
  auto raise = [](void* kept) {
    set_exception(nb::steal(static_cast<PyObject*>(kept)));
    return -1;
  };
  if (Py_AddPendingCall(raise, exception.ptr()) != 0) return false;
  exception.inc_ref();
  return true;
}

// Rule: Python runs only on a thread that holds the GIL already, since taking it could deadlock.
void relieve_from_python() {
  if (!Py_IsInitialized() || !PyGILState_Check()) return;
  nb::error_scope keep_pending_error;
  nb::object relieve, failure;
  try {
    relieve = nb::module_::import_("vrampool._base.relief").attr("relieve");
    failure = call_python(relieve, "");
  } catch (nb::python_error& error) {
    bool runs_signal_handlers = syscall(SYS_gettid) == getpid();
    if (relieve && runs_signal_handlers && raise_soon(error.value())) return;
    failure = nb::borrow(error.value());
  }
  if (failure.is_none()) return;
  set_exception(failure);
  PyErr_WriteUnraisable(relieve.ptr());
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    set_python_error(error);
  }
}

void bind_process(nb::module_& module) {
  module.def("backend", [] { return process.driver().name(); }, WithoutGil());
  module.def("is_simulated", [] { return process.is_simulated(); });
  module.def("check_environment", [] {
    environment::wants_simulated_device();
    environment::wants_slabs();
    environment::wants_guards();
    environment::device_limit(0);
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

  module.def(
      "device_memory",
      [](int device) {
        DeviceScope scope(process.driver(), process.resolve(device));
        DeviceMemory memory = process.driver().memory();
        return std::pair(memory.free, memory.total);
      },
      WithoutGil());

  module.def("free", [](Address start) {
    if (!process.free(start)) unknown_pointer(start);
  });
  module.def(
      "record_stream",
      [](Address inside, std::optional<Stream> stream) {
        return process.record_stream(inside, stream_of(stream), Match::inside);
      },
      "inside"_a, "stream"_a.none());
}

}  // namespace

void set_python_error(const Error& error) {
  // An exception that the relief put off comes first, or it would land in the caller's clean-up.
  if (error.status == VRAMPOOL_OUT_OF_MEMORY && Py_MakePendingCalls() < 0) return;
  const char* name = error.status == VRAMPOOL_OUT_OF_MEMORY  ? "OutOfMemoryError"
                     : error.status == VRAMPOOL_DRIVER_ERROR ? "Error"
                                                             : "BadValue";
  // An owner's name from C need not be UTF-8.
  std::string_view text = error.what();
  nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
  nb::object errors = nb::steal(PyImport_ImportModule("vrampool._base.errors"));
  if (message && errors) PyErr_SetObject(errors.attr(name).ptr(), message.ptr());
}

}  // namespace vrampool::python

NB_MODULE(_core, module) {
  using namespace vrampool::python;
  nb::set_leak_warnings(false);  // exit is silent with blocks still live
  nb::register_exception_translator(translate);
  process.add_relief(relieve_from_python);
  bind_process(module);
  bind_pool(module);
  bind_usage(module);
  bind_allocation(module);
  bind_streams(module);
  bind_host_memory(module);
  bind_access_order(module);
  bind_fallback(module);
  bind_sharing(module);
  bind_watchers(module);
  bind_dlpack(module);
  bind_cupy_hook(module);
  bind_torch_hooks(module);
  bind_driver_memory(module);
  bind_simulator(module);
}
