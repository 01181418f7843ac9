// Copying between any two addresses, also where devices can't reach each other.
#pragma once

#include "process/process.hpp"

namespace vrampool::core {

// Needs a DeviceScope.
inline void queue_copy(Driver& driver, Address to, Address from, size_t size, Stream stream) {
  if (driver.device_count() == 1) return driver.copy(to, from, size, stream);
  PointerInfo target = process.locate(to), source = process.locate(from);
  if (target.kind != Kind::device || source.kind != Kind::device || target.device == source.device)
    return driver.copy(to, from, size, stream);
  try {
    if (driver.can_reach(target.device, source.device) && driver.can_reach(source.device, target.device))
      return driver.copy(to, from, size, stream);
  } catch (const Error&) {
    // Pages are opened only to devices that have a pool, and only to so many.
  }
  driver.copy_between_devices(to, target.device, from, source.device, size, stream);
}

inline void copy_anywhere(int device, Address to, Address from, size_t size, Stream stream) {
  Work work{to, from};
  DeviceScope scope(process.driver(), device);
  queue_copy(process.driver(), to, from, size, stream);
  if (process.work_log.is_kept()) process.work_log.note(stream);
}

}  // namespace vrampool::core
