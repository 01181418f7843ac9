// The two ends of sharing device memory with another process. _sharing/ carries the descriptors between them.
#include "bindings.hpp"
#include "sharing/borrowed.hpp"
#include "sharing/loan.hpp"

namespace vrampool::python {
void bind_sharing(nb::module_& module) {
  module.attr("PAGE_SIZE") = kPageSize;
  module.def("pool_holding", [](Address inside) -> std::optional<PoolName> {
    auto found = process.find(inside, Match::inside);
    if (!found) return std::nullopt;
    return PoolName{found->pool->setting().kind, found->pool->setting().device};
  });
  module.def("is_on_mapped_pages", [](Address inside) {
    auto found = process.find(inside, Match::inside);
    return found && found->pool->setting().maps_pages;
  });
  nb::class_<Loan>(module, "Loan")
      .def(nb::init<PoolName, Address>())
      .def_prop_ro("maps_pages", &Loan::maps_pages)
      .def("export_page", &Loan::export_page)
      .def("export_slab", [](const Loan& loan) {
        auto [handle, slab] = loan.export_slab();
        return std::pair(as_bytes(handle), slab);
      });
  nb::class_<BorrowedPages>(module, "BorrowedPages")
      .def(nb::init<int, size_t>())
      .def("add", &BorrowedPages::add, WithoutGil())
      .def_ro("start", &BorrowedPages::start);
  nb::class_<BorrowedSlab>(module, "BorrowedSlab")
      .def("__init__",
           [](BorrowedSlab* self, int device, nb::bytes handle) {
             new (self) BorrowedSlab(device, {handle.c_str(), handle.size()});
           })
      .def_ro("start", &BorrowedSlab::start);
}

}  // namespace vrampool::python
