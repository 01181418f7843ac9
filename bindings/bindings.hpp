// What the files of the extension module share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "interpreter/gil.hpp"
#include "process/process.hpp"

namespace vrampool::python {

namespace nb = nanobind;
using namespace core;
using namespace nb::literals;

constexpr const char* kErrorsModule = "vrampool._base.errors";

using WithoutGil = nb::call_guard<GilReleased>;

// This thread has let go of the GIL by our own choice, so it may take it back.
inline thread_local bool may_heed_signals = false;

inline void wait_without_gil(const std::function<void()>& wait) {
  GilReleased released;
  Finally restore{[before = std::exchange(may_heed_signals, true)] { may_heed_signals = before; }};
  wait();
}

// For a long wait without the GIL.
inline void heed_signals() {
  GilHeld held;
  int result = 0;
  park_at_exit([&] { result = PyErr_CheckSignals(); });
  if (result < 0) nb::raise_python_error();
}

// For hooks. Python may switch threads in any call, and so end a daemon thread at exit, which would abort in
// the frames of the library that called the hook.
template <class... Arguments>
nb::object call_python(nb::handle function, const char* format, Arguments... arguments) {
  PyObject* result = nullptr;
  park_at_exit([&] { result = PyObject_CallFunction(function.ptr(), format, arguments...); });
  if (!result) nb::raise_python_error();
  return nb::steal(result);
}

inline void set_exception(nb::handle exception) { PyErr_SetObject(exception.type().ptr(), exception.ptr()); }

// At the main thread's next step in Python. False if Python has no room to note it.
inline bool raise_soon(nb::handle exception) {
  auto raise = [](void* kept) {
    set_exception(nb::steal(static_cast<PyObject*>(kept)));
    return -1;
  };
  if (Py_AddPendingCall(raise, exception.ptr()) != 0) return false;
  exception.inc_ref();
  return true;
}

// None names no stream.
inline StreamRef stream_of(std::optional<Stream> handle, bool lasting = false) {
  if (!handle) return {};
  return {*handle, lasting ? StreamRef::Life::lasting : StreamRef::Life::passing};
}

inline nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// A name from C need not be UTF-8.
inline nb::str as_text(const std::string& name) {
  return nb::borrow<nb::str>(as_bytes(name).attr("decode")("utf-8", "backslashreplace"));
}

std::string find_line(bool may_take_gil);
void set_python_error(const Error& error);

void bind_pool(nb::module_& module);
void bind_allocation(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_host_memory(nb::module_& module);
void bind_fallback(nb::module_& module);
void bind_sharing(nb::module_& module);
void bind_redirect(nb::module_& module);
void bind_observers(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_cupy_hook(nb::module_& module);
void bind_pressure(nb::module_& module);
void bind_task_region(nb::module_& module);
void bind_sleep(nb::module_& module);
void bind_watch(nb::module_& module);
void bind_neighbours(nb::module_& module);
void bind_simulator(nb::module_& module);

}  // namespace vrampool::python
