// Recordings and leak checks.
#include <unistd.h>

#include "bindings.hpp"
#include "observe/recorder.hpp"

namespace vrampool::python {
namespace {

// In a forked child the watcher is left as it is: its locks, thread and unwritten rows are the parent's.
template <class Kind>
class Watching {
 public:
  explicit Watching(std::unique_ptr<Kind> watcher) : watcher_(std::move(watcher)) {
    process.watch(*watcher_);
  }
  Watching(const Watching&) = delete;
  ~Watching() {
    if (!stop()) static_cast<void>(watcher_.release());
  }

  Kind* own() { return getpid() == process_ ? watcher_.get() : nullptr; }
  Kind* stop() {
    if (own()) process.stop_watching(*watcher_);
    return own();
  }

 private:
  std::unique_ptr<Kind> watcher_;
  pid_t process_ = getpid();
};

nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

}  // namespace

void bind_watchers(nb::module_& module) {
  process.place_finder = find_place;

  using Recording = Watching<Recorder>;
  nb::class_<Recording>(module, "Recording")
      .def("__init__",
           [](Recording* self, nb::bytes path, bool with_places, bool lazily) {
             try {
               new (self)
                   Recording(std::make_unique<Recorder>(path.c_str(), with_places, lazily, process.owners));
             } catch (const Recorder::Taken&) {
               PyErr_SetNone(PyExc_FileExistsError);
               nb::raise_python_error();
             }
           })
      .def("finish", [](Recording& self) { return self.stop() && self.own()->finish(); }, WithoutGil());

  using Tracking = Watching<Origins>;
  nb::class_<Tracking>(module, "Origins")
      .def("__init__", [](Tracking* self) { new (self) Tracking(std::make_unique<Origins>()); })
      .def("stop", [](Tracking& self) { self.stop(); })
      .def("live", [](Tracking& self) {
        nb::list blocks;
        for (const Origin& block : self.own() ? self.own()->all() : std::vector<Origin>())
          blocks.append(nb::make_tuple(block.kind, block.start, block.size,
                                       as_bytes(process.owners.name(block.owner)), as_bytes(block.place)));
        return blocks;
      });
}

}  // namespace vrampool::python
