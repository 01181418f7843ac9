// Sleep, spill and overflow.
#include <cstdio>

#include "bindings.hpp"

namespace vrampool::python {
namespace {

using Names = std::vector<std::string>;

std::vector<RegionId> known_regions(const Names& names) {
  std::vector<RegionId> found;
  std::ranges::transform(names, std::back_inserter(found), regions::known);
  return found;
}

// At the main thread's next step in Python, since the caller holds a pool's lock and perhaps not the GIL.
void warn_soon(const std::string& text) {
  auto warn = [](void* kept) {
    std::unique_ptr<std::string> words(static_cast<std::string*>(kept));
    return PyErr_WarnEx(PyExc_RuntimeWarning, words->c_str(), 1);
  };
  auto kept = std::make_unique<std::string>("vrampool: " + text);
  if (Py_IsInitialized() && Py_AddPendingCall(warn, kept.get()) == 0) return void(kept.release());
  std::fprintf(stderr, "%s\n", kept->c_str());
}

// The caller may be in a library's hook, which knows only the pool's own errors.
void heed_signals_in_work() try {
  if (may_heed_signals) heed_signals();
} catch (nb::python_error& error) {
  (GilHeld(), raise_soon(error.value()));
  throw Error(VRAMPOOL_OUT_OF_MEMORY, "out of memory: a signal ended the wait for room to wake");
}

}  // namespace

void bind_sleep(nb::module_& module) {
  process.warner = warn_soon;
  process.sleeper.heed_signals_in_work = heed_signals_in_work;
  module.def(
      "sleep",
      [](const Names& names, const Names& discarded, double timeout) {
        process.sleeper.sleep({.regions = known_regions(names),
                               .discarded = known_regions(discarded),
                               .timeout = Seconds(timeout),
                               .heed_signals = heed_signals});
      },
      WithoutGil());
  module.def(
      "wake",
      [](const Names& names, double timeout) {
        process.sleeper.wake(
            {.regions = known_regions(names), .timeout = Seconds(timeout), .heed_signals = heed_signals});
      },
      WithoutGil());
  module.def(
      "spill", [](PoolName pool, Address start, bool only_ask) { return pool->spill(start, only_ask); },
      "pool"_a, "start"_a, "only_ask"_a, WithoutGil());
  module.def("unspill", [](PoolName pool, Address start) { pool->unspill(start); }, WithoutGil());
  module.def("check_overflow", Pool::check_overflow);
  module.def(
      "overflow_devices", [](const std::string& text) { process.overflow_devices(text); }, WithoutGil());
}

}  // namespace vrampool::python
