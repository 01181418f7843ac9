// How much memory the host has for this process.
#pragma once

#include <cstddef>

namespace vrampool::core::host {

// Or the least limit of the process's cgroups.
size_t total_memory();
// Linux's MemAvailable.
size_t available_memory();
// What can be locked before the kernel has to end a process, here or in any of its cgroups.
size_t room_to_lock();
// For memory that is locked a little at a time. It asks the system only now and then.
void require_room_to_lock(size_t bytes);

}  // namespace vrampool::core::host
