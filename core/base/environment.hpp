// Settings from the VRAMPOOL_ variables and from the system. A bad value is refused by the variable's name.
#pragma once

#include <cstddef>

namespace vrampool::core::environment {

// Sets of devices are kept as the bits of a word.
constexpr int kMostDevices = 64;

bool wants_simulated_device();
int simulated_devices();
size_t simulated_memory();
bool wants_slabs();
bool insists_on_pages();
bool wants_guards();
bool allows_watch();
size_t device_limit(size_t device_memory);
size_t pinned_limit(size_t host_memory);
size_t overflow(size_t device_memory);

// The machine's, or the cgroup's if that is less.
size_t host_memory();
// What the system could hand out now, if it dropped its page cache. 0 if it does not say.
size_t available_host_memory();

}  // namespace vrampool::core::environment
