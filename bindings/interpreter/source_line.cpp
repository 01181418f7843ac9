// The line of the user's program that asked for a block. Native, because a signal handler that ran in Python
// code here would have its exception lost.
#include "bindings.hpp"

namespace vrampool::python {
namespace {

constexpr std::string_view kPassedOver[] = {"contextlib", "cuda",       "cupy", "cupy_backends", "cupyx",
                                            "numba",      "numba_cuda", "rmm",  "torch",         "vrampool"};
constexpr size_t kLongestName = 4096;  // keeps a row within what the trace reader takes

std::string text_of(nb::handle text) {
  if (!PyUnicode_Check(text.ptr())) return "";
  nb::object bytes = nb::steal(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
  if (!bytes) nb::raise_python_error();
  return std::string(PyBytes_AsString(bytes.ptr())).substr(0, kLongestName);
}

bool is_in_library(nb::handle frame) {
  std::string module = text_of(frame.attr("f_globals").attr("get")("__name__"));
  return std::ranges::count(kPassedOver, std::string_view(module).substr(0, module.find('.'))) > 0;
}

// The innermost frame outside the GPU libraries, or with none, the innermost of all.
std::string calling_line() {
  nb::object innermost = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())), frame = innermost;
  if (!innermost) return "";
  while (!frame.is_none() && is_in_library(frame)) frame = frame.attr("f_back");
  if (frame.is_none()) frame = innermost;
  nb::object code = frame.attr("f_code");
  int line = PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame.ptr()));
  return text_of(code.attr("co_filename")) + ":" + std::to_string(line) + " (" +
         text_of(code.attr("co_name")) + ")";
}

}  // namespace

// Taking the GIL could deadlock with a caller's own locks. Only PyTorch allows it: its own history does so
// too.
std::string find_line(bool may_take_gil) {
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState() || !(may_take_gil || PyGILState_Check()))
    return "";
  GilHeld held;
  nb::error_scope keep_pending_error;
  try {
    return calling_line();
  } catch (const nb::python_error&) {
    return "";
  }
}

}  // namespace vrampool::python
