// Copying between any two addresses, also where devices can't reach each other.
#pragma once

#include <optional>

#include "process/process.hpp"

namespace vrampool::core {

struct Crossing {
  int to_device, from_device;
  bool are_peers;
};

// None unless both are device memory, of different devices.
inline std::optional<Crossing> crossing_of(Driver& driver, Address to, Address from) {
  if (driver.device_count() == 1) return std::nullopt;
  PointerInfo target = process.locate(to), source = process.locate(from);
  if (target.kind != Kind::device || source.kind != Kind::device || target.device == source.device)
    return std::nullopt;
  return Crossing{
      target.device, source.device,
      driver.can_reach(target.device, source.device) && driver.can_reach(source.device, target.device)};
}

// Needs a DeviceScope.
inline void queue_copy(Driver& driver, Address to, Address from, size_t size, Stream stream) {
  std::optional<Crossing> crossing = crossing_of(driver, to, from);
  if (!crossing) return driver.copy(to, from, size, stream);
  try {
    if (crossing->are_peers) return driver.copy(to, from, size, stream);
  } catch (const Error&) {
    // Pages are opened only to devices that have a pool, and only to so many.
  }
  driver.copy_between_devices(to, crossing->to_device, from, crossing->from_device, size, stream);
}

inline void copy_anywhere(int device, Address to, Address from, size_t size, Stream stream) {
  Work work{to, from};
  DeviceScope scope(process.driver(), device);
  queue_copy(process.driver(), to, from, size, stream);
  if (process.work_log.is_kept()) process.work_log.note(stream);
}

}  // namespace vrampool::core
