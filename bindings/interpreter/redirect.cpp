// Sends the calls of another extension's method to a Python function. Setting an attribute would miss the
// references that a program has taken already, but they all lead through the method's one definition.
#include "bindings.hpp"

namespace vrampool::python {
namespace {

constexpr size_t kMostRedirects = 4;

// Never released: the methods can be called until the interpreter has gone.
struct Redirect {
  PyMethodDef original;
  PyObject* function;
} redirects[kMostRedirects];

template <size_t Index>
PyObject* call_redirected(PyObject* self, PyObject* arguments) {
  PyObject* function = redirects[Index].function;
  return arguments ? PyObject_Call(function, arguments, nullptr) : PyObject_CallOneArg(function, self);
}

constexpr PyCFunction kEntries[kMostRedirects] = {call_redirected<0>, call_redirected<1>, call_redirected<2>,
                                                  call_redirected<3>};

// Of a method that takes no arguments, or a static one. `replace` gets the method as it was, and returns the
// function to call in its place.
void redirect_method(nb::handle method, nb::callable replace) {
  static size_t count = 0;
  PyObject* object = method.ptr();
  bool is_static = PyCFunction_Check(object);
  PyMethodDef* definition = nullptr;
  if (is_static)
    definition = reinterpret_cast<PyCFunctionObject*>(object)->m_ml;
  else if (Py_IS_TYPE(object, &PyMethodDescr_Type))
    definition = reinterpret_cast<PyMethodDescrObject*>(object)->d_method;
  if (!definition || definition->ml_flags != (is_static ? METH_VARARGS | METH_STATIC : METH_NOARGS))
    refuse(std::string(nb::repr(method).c_str()) + " is not of a kind that vrampool can redirect");
  if (count == kMostRedirects) refuse("too many methods are redirected");

  size_t index = count++;
  PyMethodDef* original = &(redirects[index].original = *definition);
  nb::object before = nb::steal(is_static ? PyCFunction_New(original, nullptr)
                                          : PyDescr_NewMethod(PyDescr_TYPE(object), original));
  if (!before) nb::raise_python_error();
  redirects[index].function = replace(before).release().ptr();
  definition->ml_meth = kEntries[index];
}

}  // namespace

void bind_redirect(nb::module_& module) { module.def("redirect_method", redirect_method); }

}  // namespace vrampool::python
