// Python's functions as providers of memory under pressure, and what Python adds to the error if none helps.
#include <sys/syscall.h>

#include "bindings.hpp"
#include "interpreter/errand.hpp"

namespace vrampool::python {
namespace {

// Never released: blocks are still asked for while the interpreter exits.
nb::handle error_class, import_module;

bool holds_gil() { return Py_IsInitialized() && PyGILState_Check(); }

// For a call in the middle of some library's. An exception does not leave it, and counts as false.
template <class Call>
bool quietly(Call call, nb::handle culprit) {
  nb::error_scope keep_pending_error;
  try {
    return call();
  } catch (nb::python_error& error) {
    // Our errors, CuPy's and PyTorch's are of these two classes. Any other is a signal handler's, which
    // the program must still get.
    bool is_failure = error.matches(PyExc_RuntimeError) || error.matches(error_class);
    bool runs_signal_handlers = syscall(SYS_gettid) == getpid();
    if (!is_failure && runs_signal_handlers && raise_soon(error.value())) return false;
    error.discard_as_unraisable(culprit);
    return false;
  }
}

// The function takes a device, or None for every one. A last resort's also takes the least that would help,
// and says whether it gave anything.
bool ask(nb::handle function, Cost cost, const Demand& demand) {
  auto call = [=] {
    if (is_last_resort(cost))
      return call_python(function, "(in)", demand.device, static_cast<Py_ssize_t>(demand.bytes)).is(Py_True);
    nb::object device = demand.device == Demand::kEveryDevice ? nb::none() : nb::cast(demand.device);
    return call_python(function, "(O)", device.ptr()), true;
  };
  if (!demand.is_shortage) return call();
  if (holds_gil()) return quietly(call, function);
  // The collector would run finalisers that may need the locks of the thread that is short.
  return cost != Cost::garbage && run_errand([=] { return quietly(call, function); });
}

std::string find_leftovers(Kind kind, int device, size_t least) {
  auto text = std::make_shared<std::string>();  // an errand may outlast this call
  auto look = [=] {
    // Imported only now, so that a program that never runs out pays nothing.
    nb::object module = call_python(import_module, "(s)", "vrampool._notebook.leftovers");
    nb::object found = call_python(module.attr("describe"), "(Oin)", nb::cast(kind).ptr(), device,
                                   static_cast<Py_ssize_t>(least));
    return *text = nb::cast<std::string>(found), true;
  };
  auto look_quietly = [=] {
    // The collector would run finalisers that may need the locks of the thread that is short.
    bool was_collecting = PyGC_Disable(), has_looked = quietly(look, Py_None);
    if (was_collecting) PyGC_Enable();
    return has_looked;
  };
  return (holds_gil() ? look_quietly() : run_errand(look_quietly)) ? *text : "";
}

}  // namespace

void bind_pressure(nb::module_& module) {
  error_class = nb::object(nb::module_::import_(kErrorsModule).attr("Error")).release();
  import_module = nb::object(nb::module_::import_("importlib").attr("import_module")).release();
  process.pressure.leftover_finder = find_leftovers;
  nb::enum_<Cost>(module, "Cost")
      .value("cache", Cost::cache)
      .value("garbage", Cost::garbage)
      .value("workspace", Cost::workspace)
      .value("idle_variable", Cost::idle_variable);
  nb::class_<Provider>(module, "Provider").def("remove", [](Provider& provider) {
    process.pressure.remove(provider);
  });
  module.def(
      "add_provider",
      [](Cost cost, nb::callable function, bool holds_blocks) {
        return &process.pressure.add({cost, std::bind_front(ask, function.release(), cost), holds_blocks});
      },
      "cost"_a, "give"_a, "holds_blocks"_a = false, nb::rv_policy::reference);
  module.def("reclaim", [](Cost dearest) {
    process.pressure.reclaim({Demand::kEveryDevice, Demand::kEverything, dearest, false});
  });
  module.def("is_initialised",
             [](nb::handle object) { return nb::inst_check(object) && nb::inst_ready(object); });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(end_errands));
}

}  // namespace vrampool::python
