// The most that a pool and each of its owners have held. Makes no driver call, so it is safe at exit.
#include "bindings.hpp"

namespace vrampool::python {
namespace {

nb::tuple peaks_of(PoolName pool) {
  Ledger ledger;
  wait_without_gil([&] { pool->with_ledger([&](const Ledger& now) { ledger = now; }); });
  nb::dict by_library;
  for (size_t owner = 0; owner < process.owners.count(); ++owner) {
    if (ledger.by_owner[owner].blocks_ever == 0) continue;
    // A name from C need not be UTF-8.
    const std::string& name = process.owners.name(static_cast<Owner>(owner));
    by_library[nb::bytes(name.data(), name.size()).attr("decode")("utf-8", "backslashreplace")] =
        ledger.by_owner[owner].peak_bytes;
  }
  return nb::make_tuple(ledger.peak_reserved, ledger.peak_in_use, by_library);
}

}  // namespace

void bind_usage(nb::module_& module) { module.def("peaks", peaks_of); }

}  // namespace vrampool::python
