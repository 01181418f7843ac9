// Joining the other processes of this user, and calling on them for the command line.
#include "bindings.hpp"
#include "interpreter/errand.hpp"
#include "neighbours/answers.hpp"
#include "neighbours/call.hpp"
#include "neighbours/neighbourhood.hpp"
#include "neighbours/program_name.hpp"

namespace vrampool::python {
namespace {

nb::dict as_dict(const Amounts& amounts) {
  nb::dict result;
  for (const auto& [name, bytes] : amounts)
    result[as_text(name)] = nb::cast(bytes) + result.get(as_text(name), nb::int_(0));
  return result;
}

std::optional<double> as_seconds(uint64_t milliseconds) {
  return milliseconds == Status::kNever ? std::nullopt
                                        : std::optional(static_cast<double>(milliseconds) / 1000);
}

std::vector<Call> survey_all() {
  std::optional<Folder> folder = Folder::open(false);
  return folder ? survey(*folder) : std::vector<Call>();
}

// One that has replaced its program has left a socket behind, under the same id.
std::optional<Call> call_process(int pid) {
  std::optional<Folder> folder = Folder::open(false);
  for (const Door& door : folder ? folder->doors() : std::vector<Door>()) {
    if (door.is_in_our_space && door.pid != pid) continue;
    if (Call call(*folder, door, Say::tell); call.pid == pid && call.state != Call::State::gone) return call;
  }
  return std::nullopt;
}

Call follow_with(const Call& call, Say request) {
  std::optional<Folder> folder = Folder::open(false);
  if (!folder) refuse("the folder of its socket is gone");
  return {*folder, call.door, request};
}

// Never destroyed, since a command may come while the interpreter exits.
nb::object& after_sleep = *new nb::object;

// A thread that has the GIL and waits at the gate gets back to Python before it can start anything new.
void run_after_sleep() {
  static constexpr auto run = [](void*) {
    try {
      call_python(after_sleep, "()");
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(after_sleep);
    }
    return 0;
  };
  if (!run_errand([] { return run(nullptr), true; }) && Py_IsInitialized()) Py_AddPendingCall(run, nullptr);
}

}  // namespace

void bind_neighbours(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("neighbours");
  nb::enum_<Say>(module, "Request")
      .value("tell", Say::tell)
      .value("trim", Say::trim)
      .value("sleep", Say::sleep)
      .value("sleep_deeply", Say::sleep_deeply)
      .value("wake", Say::wake)
      .value("pause", Say::pause)
      .value("resume", Say::resume)
      .value("hold", Say::hold)
      .value("step", Say::step)
      .value("nudge", Say::nudge)
      .value("end_hold", Say::end_hold);
  nb::class_<Holding>(module, "Holding")
      .def_prop_ro("uuid", [](const Holding& holding) { return as_text(holding.uuid); })
      .def_ro("device", &Holding::device)
      .def_ro("total", &Holding::total)
      .def_ro("reserved", &Holding::reserved)
      .def_ro("in_use", &Holding::in_use)
      .def_ro("asleep", &Holding::asleep)
      .def_ro("spare", &Holding::spare)
      .def_ro("by_sleep", &Holding::by_sleep)
      .def_ro("paged_in", &Holding::paged_in)
      .def_ro("paged_out", &Holding::paged_out)
      .def_ro("paging_ns", &Holding::paging_ns)
      .def_prop_ro("by_library", [](const Holding& holding) { return as_dict(holding.by_library); })
      .def_prop_ro("outside", [](const Holding& holding) { return as_dict(holding.outside); });
  nb::class_<Call>(module, "Call")
      .def_ro("pid", &Call::pid)
      .def_prop_ro("own_pid", [](const Call& call) { return call.door.pid; })
      .def_prop_ro("state",
                   [](const Call& call) {
                     constexpr const char* kNames[] = {"waiting", "done",   "busy",
                                                       "refused", "silent", "gone"};
                     return kNames[static_cast<int>(call.state)];
                   })
      .def_prop_ro("words", [](const Call& call) { return as_text(call.words); })
      .def_prop_ro("name", [](const Call& call) { return as_text(call.status.name); })
      .def_prop_ro("shares", [](const Call& call) { return call.status.shares != 0; })
      .def_prop_ro("is_asleep", [](const Call& call) { return call.status.is_asleep != 0; })
      .def_prop_ro("is_deep", [](const Call& call) { return call.status.is_deep != 0; })
      .def_prop_ro("is_paused", [](const Call& call) { return call.status.is_paused != 0; })
      .def_prop_ro("is_waiting", [](const Call& call) { return call.status.waits_since != 0; })
      .def_prop_ro("sleep_when_idle",
                   [](const Call& call) { return as_seconds(call.status.sleeps_after_ms); })
      .def_prop_ro(
          "cards", [](const Call& call) { return call.status.cards; }, nb::rv_policy::move)
      .def("follow_with", follow_with, WithoutGil())
      .def(
          "listen",
          [](Call& call, int patience_ms) { return Call::listen({&call, 1}, Milliseconds(patience_ms)); },
          "patience_ms"_a = 100, WithoutGil());

  module.def("join", join_neighbours, "share"_a.none(), "sleep_when_idle"_a.none(), WithoutGil());
  module.def("call_after_sleep", [](nb::callable function) {
    after_sleep = function;
    Answers::after_sleep = run_after_sleep;
  });
  module.def("folder", [] {
    std::optional<std::string> path = environment::neighbours_folder();
    return path ? std::optional(as_text(*path)) : std::nullopt;
  });
  module.def("check_folder", [](bool may_create) { Folder::open(may_create); });
  module.def("survey", survey_all, WithoutGil());
  module.def("call", call_process, WithoutGil());
  module.def("program_name", [](int pid) { return as_text(program_name(std::to_string(pid))); });
}

}  // namespace vrampool::python
