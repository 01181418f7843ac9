// Recordings and leak checks.
#include <unistd.h>

#include "bindings.hpp"
#include "observe/recorder.hpp"

namespace vrampool::python {
namespace {

// In a forked child the observer is left as it is: its locks, thread and unwritten rows are the parent's.
template <class Kind>
class Observing {
 public:
  explicit Observing(std::unique_ptr<Kind> observer) : observer_(std::move(observer)) {
    process.add_observer(*observer_);
  }
  Observing(const Observing&) = delete;
  ~Observing() {
    if (!stop()) static_cast<void>(observer_.release());
  }

  Kind* own() { return getpid() == process_ ? observer_.get() : nullptr; }
  Kind* stop() {
    if (own()) process.remove_observer(*observer_);
    return own();
  }

 private:
  std::unique_ptr<Kind> observer_;
  pid_t process_ = getpid();
};

}  // namespace

void bind_observers(nb::module_& module) {
  process.line_finder = find_line;

  using Recording = Observing<Recorder>;
  nb::class_<Recording>(module, "Recording")
      .def("__init__",
           [](Recording* self, nb::bytes path, bool with_lines, bool lazily) {
             try {
               new (self)
                   Recording(std::make_unique<Recorder>(path.c_str(), with_lines, lazily, process.owners));
             } catch (const Recorder::Taken&) {
               PyErr_SetNone(PyExc_FileExistsError);
               nb::raise_python_error();
             }
           })
      .def("finish", [](Recording& self) { return self.stop() && self.own()->finish(); }, WithoutGil());

  using Tracking = Observing<Origins>;
  nb::class_<Tracking>(module, "Origins")
      .def("__init__", [](Tracking* self) { new (self) Tracking(std::make_unique<Origins>()); })
      .def("stop", [](Tracking& self) { self.stop(); })
      .def("live", [](Tracking& self) {
        nb::list blocks;
        for (const Origin& block : self.own() ? self.own()->all() : std::vector<Origin>())
          blocks.append(nb::make_tuple(block.kind, block.start, block.size,
                                       as_bytes(process.owners.name(block.owner)), as_bytes(block.line)));
        return blocks;
      });
}

}  // namespace vrampool::python
