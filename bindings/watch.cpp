// The watch on the driver's calls.
#include "intercept/watch.hpp"

#include "bindings.hpp"

namespace vrampool::python {

void bind_watch(nb::module_& module) {
  module.def("start_watch", [] { return process.start_watch(); });
  module.def("pool_stream_ordered", watch::pool_stream_ordered);
  module.def("launches_seen", watch::launches_seen);
  module.def("pool_library", watch::pool_library);
  module.def("pool_everything", watch::pool_everything);
  module.def("pools_everything", watch::pools_everything);
  module.def("outside", [](Kind kind, int device) {
    nb::dict by_name;
    for (const watch::Outside& other : watch::outside(kind, device))
      by_name[as_text(other.name)] = other.bytes;
    return by_name;
  });
  module.def("append_usage",
             [](nb::bytes path, nb::bytes program) { watch::append_usage(path.c_str(), program.c_str()); });
}

}  // namespace vrampool::python
