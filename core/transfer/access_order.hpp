// Orders the accesses to one piece of device memory across streams: a read follows the last write, and a
// write follows everything. Native because it is on the microsecond path of persistent variables.
#pragma once

#include <map>

#include "process/process.hpp"

namespace vrampool::core {

// Its owner's lock keeps calls apart.
class AccessOrder {
 public:
  explicit AccessOrder(int device) : device_(device) {}
  AccessOrder(const AccessOrder&) = delete;
  ~AccessOrder();

  // With no stream, the host waits.
  void begin(StreamRef stream, bool writes, WaitWrapper wrap_wait);
  // With no stream, the access may have been on any.
  void end(StreamRef stream, bool wrote);

 private:
  struct Access {
    OwnedEvent event;
    bool wrote = false;
  };

  int device_;
  std::map<StreamKey, Access> accesses_;  // each stream's latest
};

}  // namespace vrampool::core
