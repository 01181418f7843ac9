// Memory that the host can touch: where an address lies, page-locking, and hints for managed memory.
#include "transfer/host_memory.hpp"

#include "bindings.hpp"

namespace vrampool::python {
void bind_host_memory(nb::module_& module) {
  nb::class_<PointerInfo>(module, "PointerInfo")
      .def_ro("kind", &PointerInfo::kind)
      .def_ro("device", &PointerInfo::device)
      .def_ro("for_kernels", &PointerInfo::for_kernels)
      .def_ro("range_start", &PointerInfo::range_start);
  module.def("locate", [](Address address) { return process.locate(address); });
  module.def("device_in_use", [] { return device_in_use(process.driver()); });

  nb::class_<PageLock>(module, "PageLock")
      .def(nb::init<int, Address, size_t>())
      .def_prop_ro("is_locked", &PageLock::is_locked)
      .def("lock", &PageLock::lock, WithoutGil())
      .def("unlock", &PageLock::unlock, WithoutGil());

  module.attr("HOST") = kHost;
  nb::enum_<Advice>(module, "Advice")
      .value("read_mostly", Advice::read_mostly)
      .value("unset_read_mostly", Advice::unset_read_mostly)
      .value("preferred_location", Advice::preferred_location)
      .value("unset_preferred_location", Advice::unset_preferred_location)
      .value("accessed_by", Advice::accessed_by)
      .value("unset_accessed_by", Advice::unset_accessed_by);
  module.def(
      "prefetch",
      [](int device, Address start, size_t size, int location, Stream stream) {
        give_hint(device, location, [&](Driver& driver) { driver.prefetch(start, size, location, stream); });
      },
      WithoutGil());
  module.def(
      "advise",
      [](int device, Address start, size_t size, Advice advice, int location) {
        give_hint(device, location, [&](Driver& driver) { driver.advise(start, size, advice, location); });
      },
      WithoutGil());
}

}  // namespace vrampool::python
