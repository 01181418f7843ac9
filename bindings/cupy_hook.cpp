// CuPy's allocator, and the memory objects that it gives. Both are called with the GIL held.
#include "bindings.hpp"

// After Python.h.
#include <structmember.h>

namespace vrampool::python {
namespace {

// CuPy's BaseMemory, and after it what its PooledMemory adds. The adapter checks the first part.
struct BaseMemory {
  PyObject object;
  intptr_t ptr;
  size_t size;
  int device;
};
struct Memory : BaseMemory {
  PyObject* attributes;
};

struct Hook {
  // Cython's last argument says whether to skip a Python override.
  intptr_t (*current_stream)(int device);
  int (*current_device)(int);
  bool may_have_memory_hooks = false;
  Owner owner;
  nb::object memory_type, pointer_type;
  nb::object adapter;                   // has the methods that are called below
  uint64_t started = 0, has_freed = 0;  // a bit per device
};
// Never deleted: arrays are still freed while the interpreter exits.
Hook* hook;

template <class... Arguments>
nb::object ask(const char* method, const char* format, Arguments... arguments) {
  return call_python(hook->adapter.attr(method), format, arguments...);
}

bool has_memory_hooks() {
  return hook->may_have_memory_hooks && Py_IsInitialized() && nb::bool_(ask("memory_hooks", nullptr));
}

Address take(size_t size, int device) {
  Pool& pool = process.pool(Kind::device, device);
  if (!(hook->started >> device & 1)) [[unlikely]] {
    ask("apply_limit", nullptr);
    hook->started |= uint64_t{1} << device;
  }
  StreamRef stream{static_cast<Stream>(hook->current_stream(device)), StreamRef::Life::passing};
  for (;;) {
    try {
      return pool.allocate({size, stream, hook->owner, wait_without_gil});
    } catch (const Error& error) {
      if (error.status != VRAMPOOL_OUT_OF_MEMORY) throw;
      ask("make_room_or_raise", "Ky", static_cast<unsigned long long>(size), error.what());
    }
  }
}

// The block's stream may be dead by now; this way of freeing never touches it.
void release(Address start, int device) noexcept {
  try {
    if (Pool* pool = process.existing_pool(Kind::device, device)) pool->free(start);
    hook->has_freed |= uint64_t{1} << device;
  } catch (const std::exception&) {
    // The driver has failed. The block stays taken, which is safe.
  }
}

// A hook's error is printed, as CuPy prints one from a finaliser.
[[gnu::cold]] void tell_hooks(const char* event, const Memory& memory, Address start) noexcept {
  nb::error_scope pending;
  try {
    if (has_memory_hooks())
      ask("tell_of_free", "siKKK", event, memory.device, static_cast<unsigned long long>(memory.size),
          static_cast<unsigned long long>(start), reinterpret_cast<unsigned long long>(&memory));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("a CuPy memory hook");
  }
}

void free_block(PyObject* self) noexcept {
  auto& memory = *reinterpret_cast<Memory*>(self);
  auto start = static_cast<Address>(std::exchange(memory.ptr, 0));
  if (!start) return;
  bool is_heard = hook->may_have_memory_hooks;
  if (is_heard) tell_hooks("free_preprocess", memory, start);
  release(start, memory.device);
  if (is_heard) tell_hooks("free_postprocess", memory, start);
}

void destroy(PyObject* self) noexcept {
  free_block(self);
  if (PyObject* attributes = reinterpret_cast<Memory*>(self)->attributes)
    park_at_exit([&] { Py_DECREF(attributes); });
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

nb::object allocate(size_t size) {
  nb::object owned =
      nb::steal(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(hook->memory_type.ptr()), 0));
  if (!owned) nb::raise_python_error();
  auto& memory = *reinterpret_cast<Memory*>(owned.ptr());
  memory.device = hook->current_device(0);
  if (PyErr_Occurred()) nb::raise_python_error();
  if (size) memory.ptr = static_cast<intptr_t>(take(size, memory.device));
  memory.size = round_up(size, kAlignment);
  return hook->pointer_type(owned, 0);
}

// Not bound by nanobind, so that its `__self__` can be CuPy's pool, where programs look for it.
PyObject* call_malloc(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) noexcept {
  bool is_named = keywords && PyTuple_GET_SIZE(keywords) > 0;
  if (count + (is_named ? PyTuple_GET_SIZE(keywords) : 0) != 1 ||
      (is_named && PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, 0), "size")))
    return PyErr_Format(PyExc_TypeError, "malloc() takes one argument, the size");
  try {
    nb::object number = nb::steal(PyNumber_Index(arguments[0]));
    size_t size = number ? PyLong_AsSize_t(number.ptr()) : 0;
    if (PyErr_Occurred()) return nullptr;
    return (has_memory_hooks() ? ask("allocate_with_hooks", "O", number.ptr()) : allocate(size))
        .release()
        .ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const Error& error) {
    set_python_error(error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

nb::object make_memory_type(nb::handle base) {
  nb::object sample = base();
  sample.attr("ptr") = 1, sample.attr("size") = 2, sample.attr("device_id") = 3;
  const auto& seen = *reinterpret_cast<BaseMemory*>(sample.ptr());
  if (Py_TYPE(sample.ptr())->tp_basicsize != sizeof(BaseMemory) || PyObject_IS_GC(sample.ptr()) ||
      seen.ptr != 1 || seen.size != 2 || seen.device != 3)
    refuse("CuPy's BaseMemory has an unexpected layout");

  auto free = [](PyObject* self, PyObject*) { return free_block(self), Py_NewRef(Py_None); };
  static PyMethodDef methods[] = {{"free", free, METH_NOARGS, "Gives the block back to the pool now."}, {}};
  static PyMemberDef members[] = {{"__dictoffset__", T_PYSSIZET, sizeof(BaseMemory), READONLY, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                {Py_tp_methods, methods},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec{"vrampool._adapters.cupy_pools.PooledMemory", sizeof(Memory), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  nb::object type = nb::steal(PyType_FromSpecWithBases(&spec, base.ptr()));
  if (!type) nb::raise_python_error();
  return type;
}

// Cython names each capsule after its function's type.
template <class Function>
void unpack(Function*& function, nb::capsule capsule, std::string_view type) {
  if (capsule.name() != type)
    refuse("a function of CuPy's has the unexpected type " + std::string(capsule.name()));
  function = reinterpret_cast<Function*>(capsule.data());
}

// What assigning to `__class__` does, which Python allows only where the old class is written in Python.
void become(nb::handle object, nb::type_object subclass) {
  PyTypeObject *from = Py_TYPE(object.ptr()), *to = reinterpret_cast<PyTypeObject*>(subclass.ptr());
  if (to->tp_base != from || to->tp_basicsize != from->tp_basicsize ||
      to->tp_dictoffset != from->tp_dictoffset || to->tp_weaklistoffset != from->tp_weaklistoffset ||
      PyType_IS_GC(to) != PyType_IS_GC(from))
    refuse(std::string("can't change the class of a ") + from->tp_name);
  Py_SET_TYPE(object.ptr(), reinterpret_cast<PyTypeObject*>(subclass.inc_ref().ptr()));
}

}  // namespace

void bind_cupy_hook(nb::module_& module) {
  module.def("cupy_hook", [](nb::object pool, nb::object adapter, Owner owner, nb::handle base_memory,
                             nb::object pointer_type, nb::capsule stream, nb::capsule device) {
    auto made = std::make_unique<Hook>();
    unpack(made->current_stream, stream, "intptr_t (int)");
    unpack(made->current_device, device, "int (int __pyx_skip_dispatch)");
    made->owner = owner;
    made->memory_type = make_memory_type(base_memory);
    made->pointer_type = pointer_type;
    made->adapter = adapter;
    hook = made.release();
    static PyMethodDef method{"malloc", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_malloc)),
                              METH_FASTCALL | METH_KEYWORDS, "Takes a block from vrampool."};
    return nb::make_tuple(nb::steal(PyCFunction_New(&method, pool.ptr())), hook->memory_type);
  });
  module.def("cupy_allocate", [](size_t size) { return allocate(size); });
  module.def("cupy_expect_memory_hooks", [] { hook->may_have_memory_hooks = true; });
  module.def("cupy_has_freed", [](int device) {
    uint64_t bit = uint64_t{1} << device;
    return (std::exchange(hook->has_freed, hook->has_freed & ~bit) & bit) != 0;
  });
  module.def("become", become);
}

}  // namespace vrampool::python
