// A method with a fallback. Native, because a pending Ctrl-C is raised as a Python function begins, before
// any try block of its own.
#include "bindings.hpp"

namespace vrampool::python {
namespace {

// Plain C, with no destructors: an exiting Python may end the thread inside either call.
PyObject* call(PyObject* functions, PyObject* const* arguments, Py_ssize_t count) {
  auto run = [&](int index) {
    return PyObject_Vectorcall(PyTuple_GET_ITEM(functions, index), arguments, static_cast<size_t>(count),
                               nullptr);
  };
  if (PyObject* result = run(0)) return result;
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  Py_XDECREF(run(1));
  PyErr_Restore(type, error, traceback);
  return nullptr;
}

PyMethodDef with_fallback = {"with_fallback",
                             reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL,
                             nullptr};

}  // namespace

void bind_fallback(nb::module_& module) {
  // If `method` raises, `fallback` gets the same arguments, and the exception goes on.
  module.def("with_fallback", [](nb::callable method, nb::callable fallback) {
    nb::object function = nb::steal(PyCFunction_New(&with_fallback, nb::make_tuple(method, fallback).ptr()));
    PyObject* result = function ? PyInstanceMethod_New(function.ptr()) : nullptr;
    if (!result) nb::raise_python_error();
    return nb::steal(result);
  });
}

}  // namespace vrampool::python
