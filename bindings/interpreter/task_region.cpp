// The region that a Python task is in, which a context variable holds. Libraries allocate without the GIL, so
// the variable can't be asked for in the usual way.
#include <cstring>

#include "bindings.hpp"

namespace vrampool::python {
namespace {

// A copy of the context may outlive the `with` block, and another task may end that, as one does for a
// generator. So the variable is never put back: its value ends.
struct Visit {
  regions::Entry entry;
  std::shared_ptr<Visit> outer;
  std::atomic<bool> has_ended = false;

  void end() { regions::count_visits(-!has_ended.exchange(true)); }
};
using VisitPtr = std::shared_ptr<Visit>;

const VisitPtr& innermost_open(const VisitPtr& visit) {
  return visit && visit->has_ended ? innermost_open(visit->outer) : visit;
}

struct TaskRegion {
  VisitPtr visit;

  TaskRegion(const std::optional<std::string>& name, const TaskRegion* outer)
      : visit(new Visit{regions::enter(name ? process.region_named(*name) : 0),
                        outer ? innermost_open(outer->visit) : nullptr}) {
    regions::count_visits(1);
  }
};

PyTypeObject* region_type = nullptr;

// A context keeps its variables in a tree of these, which never changes once it is made.
bool is_of_tree(PyTypeObject* type) {
  return !(type->tp_flags & Py_TPFLAGS_HEAPTYPE) && std::strncmp(type->tp_name, "hamt", 4) == 0;
}

// The collector's way through a container touches no count of references.
int search(PyObject* object, void* found) {
  PyTypeObject* type = Py_TYPE(object);
  if (type != region_type) return is_of_tree(type) ? type->tp_traverse(object, search, found) : 0;
  if (const VisitPtr& open = innermost_open(nb::inst_ptr<TaskRegion>(object)->visit))
    *static_cast<regions::Entry*>(found) = open->entry;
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
  auto type = nb::class_<TaskRegion>(module, "TaskRegion")
                  .def(nb::init<const std::optional<std::string>&, const TaskRegion*>(), "name"_a.none(),
                       "outer"_a.none())
                  .def("end", [](TaskRegion& region) { region.visit->end(); });
  region_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  regions::find_for_this_task = find_for_this_task;
  // With no frame of Python's, which torch.compile would trace.
  module.def("by_region", [](nb::callable outside, nb::callable inside) {
    return nb::cpp_function([=](nb::args arguments, nb::kwargs keywords) {
      PyObject* result = nullptr;
      park_at_exit([&] {
        result =
            PyObject_Call((regions::current() ? inside : outside).ptr(), arguments.ptr(), keywords.ptr());
      });
      return result ? nb::steal(result) : throw nb::python_error();
    });
  });
}

}  // namespace vrampool::python
