// Joining the other processes of this user, and calling on them for the command line.
#include "bindings.hpp"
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

}  // namespace

void bind_neighbours(nb::module_& parent) {
  nb::module_ module = parent.def_submodule("neighbours");
  nb::enum_<Say>(module, "Request")
      .value("tell", Say::tell)
      .value("trim", Say::trim)
      .value("sleep", Say::sleep)
      .value("wake", Say::wake);
  nb::class_<Holding>(module, "Holding")
      .def_prop_ro("uuid", [](const Holding& holding) { return as_text(holding.uuid); })
      .def_ro("device", &Holding::device)
      .def_ro("total", &Holding::total)
      .def_ro("reserved", &Holding::reserved)
      .def_ro("in_use", &Holding::in_use)
      .def_ro("asleep", &Holding::asleep)
      .def_ro("spare", &Holding::spare)
      .def_ro("by_sleep", &Holding::by_sleep)
      .def_prop_ro("paging",
                   [](const Holding& holding) -> nb::object {
                     const std::optional<Paging>& paging = holding.paging;
                     if (!paging) return nb::none();
                     return nb::make_tuple(paging->in, paging->out, paging->seconds);
                   })
      .def_prop_ro("by_library", [](const Holding& holding) { return as_dict(holding.by_library); })
      .def_prop_ro("outside", [](const Holding& holding) { return as_dict(holding.outside); });
  nb::class_<Call>(module, "Call")
      .def_ro("pid", &Call::pid)
      .def_prop_ro("own_pid", [](const Call& call) { return call.door.pid; })
      .def_prop_ro("state",
                   [](const Call& call) {
                     constexpr const char* kNames[] = {"waiting", "done", "refused", "silent", "gone"};
                     return kNames[static_cast<int>(call.state)];
                   })
      .def_prop_ro("refusal", [](const Call& call) { return as_text(call.refusal); })
      .def_prop_ro("name", [](const Call& call) { return as_text(call.status.name); })
      .def_prop_ro("shares", [](const Call& call) { return call.status.shares; })
      .def_prop_ro("is_asleep", [](const Call& call) { return call.status.is_asleep; })
      .def_prop_ro("sleep_when_idle",
                   [](const Call& call) { return as_seconds(call.status.sleeps_after_ms); })
      .def_prop_ro(
          "cards", [](const Call& call) { return call.status.cards; }, nb::rv_policy::move)
      .def("follow_with", follow_with, WithoutGil())
      .def("listen", [](Call& call) { return Call::listen({&call, 1}, Milliseconds(100)); }, WithoutGil());

  module.def("join", join_neighbours, "share"_a, "sleep_when_idle"_a.none(), WithoutGil());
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
