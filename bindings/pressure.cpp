// Python's functions as providers of memory under pressure.
#include <sys/syscall.h>

#include "bindings.hpp"
#include "interpreter/errand.hpp"

namespace vrampool::python {
namespace {

bool holds_gil() { return Py_IsInitialized() && PyGILState_Check(); }

// Its function takes a device, or None for every one. A last resort's also takes the least that would help,
// and says whether it gave anything.
class PythonProvider final : public Provider {
 public:
  PythonProvider(Cost its_cost, nb::object function) : Provider(its_cost), function_(std::move(function)) {}

  bool give(const Demand& demand) override {
    if (!demand.is_shortage) return call(demand);
    if (holds_gil()) return call_quietly(demand);
    // The collector would run finalisers that may need the locks of the thread that is short.
    return cost != Cost::garbage && run_errand([this, demand] { return call_quietly(demand); });
  }

 private:
  bool call(const Demand& demand) {
    if (is_last_resort(cost))
      return call_python(function_, "(in)", demand.device, static_cast<Py_ssize_t>(demand.bytes)).is(Py_True);
    nb::object device = demand.device == Demand::kEveryDevice ? nb::none() : nb::cast(demand.device);
    return call_python(function_, "(O)", device.ptr()), true;
  }

  bool call_quietly(const Demand& demand) {
    nb::error_scope keep_pending_error;
    try {
      return call(demand);
    } catch (nb::python_error& error) {
      // Our errors, CuPy's and PyTorch's are of these two classes. Any other is a signal handler's, which
      // the program must still get.
      bool is_failure = error.matches(PyExc_RuntimeError) || error.matches(error_class_);
      bool runs_signal_handlers = syscall(SYS_gettid) == getpid();
      if (!is_failure && runs_signal_handlers && raise_soon(error.value())) return false;
      error.discard_as_unraisable(function_);
      return false;
    }
  }

  nb::object function_;
  nb::object error_class_ = nb::module_::import_(kErrorsModule).attr("Error");
};

}  // namespace

void bind_pressure(nb::module_& module) {
  nb::enum_<Cost>(module, "Cost")
      .value("cache", Cost::cache)
      .value("garbage", Cost::garbage)
      .value("workspace", Cost::workspace)
      .value("idle_variable", Cost::idle_variable);
  nb::class_<PythonProvider>(module, "Provider").def("remove", [](PythonProvider& provider) {
    process.pressure.remove(provider);
  });
  module.def(
      "add_provider",
      [](Cost cost, nb::callable function) {
        auto* provider = new PythonProvider(cost, std::move(function));
        process.pressure.add(*provider);
        return provider;
      },
      nb::rv_policy::reference);
  module.def("reclaim", [](Cost dearest) {
    process.pressure.reclaim({Demand::kEveryDevice, Demand::kEverything, dearest, false});
  });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(end_errands));
}

}  // namespace vrampool::python
