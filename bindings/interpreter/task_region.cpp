// The region that a Python task is in, which a context variable holds. Libraries allocate without the GIL, so
// the variable can't be asked for in the usual way.
#include <cstring>

#include "bindings.hpp"

namespace vrampool::python {
namespace {

PyTypeObject* entry_type = nullptr;

// A context keeps its variables in a tree of these, which never changes once it is made.
bool is_of_tree(PyTypeObject* type) {
  return !(type->tp_flags & Py_TPFLAGS_HEAPTYPE) && std::strncmp(type->tp_name, "hamt", 4) == 0;
}

// The collector's way through a container touches no count of references.
int search(PyObject* object, void* found) {
  PyTypeObject* type = Py_TYPE(object);
  if (type != entry_type) return is_of_tree(type) ? type->tp_traverse(object, search, found) : 0;
  *static_cast<regions::Entry*>(found) = *nb::inst_ptr<regions::Entry>(object);
  return 1;
}

// Only this thread can change or leave its context, and it is here.
regions::Entry find_for_this_task() {
  regions::Entry found;
  PyThreadState* thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
  if (PyObject* context = thread ? thread->context : nullptr)
    Py_TYPE(context)->tp_traverse(context, search, &found);
  return found;
}

}  // namespace

void bind_task_region(nb::module_& module) {
  entry_type = reinterpret_cast<PyTypeObject*>(nb::class_<regions::Entry>(module, "RegionEntry").ptr());
  regions::find_for_this_task = find_for_this_task;
  module.def(
      "enter_region",
      [](std::optional<std::string> name) { return regions::enter(name ? process.region_named(*name) : 0); },
      "name"_a.none());
}

}  // namespace vrampool::python
