// DLPack capsules over memory that a Python object keeps alive.
#include <nanobind/ndarray.h>

#include "bindings.hpp"

namespace vrampool::python {
namespace {

nb::object make_exporter(nb::handle owner, Address start, const std::vector<size_t>& shape,
                         const std::vector<int64_t>& strides, uint8_t type_code, uint8_t bits,
                         int device_type, int device, bool read_only) {
  auto make = [&]<class... Traits> {
    nb::ndarray<nb::array_api, Traits...> array(reinterpret_cast<void*>(start), shape.size(), shape.data(),
                                                owner, strides.data(), {type_code, bits, 1}, device_type,
                                                device);
    return nb::cast(array, nb::rv_policy::reference);
  };
  return read_only ? make.operator()<nb::ro>() : make.operator()<>();
}

}  // namespace

void bind_dlpack(nb::module_& module) { module.def("dlpack_exporter", make_exporter); }

}  // namespace vrampool::python
