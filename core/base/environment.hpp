// Settings from the VRAMPOOL_ variables. A bad value is refused by the variable's name.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace vrampool::core::environment {

// Sets of devices are kept as the bits of a word.
constexpr int kMostDevices = 64;

// Empty if it is not set.
std::string variable(const char* name);

bool wants_simulated_device();
int simulated_devices();
size_t simulated_memory();
// The files of those that other processes share, from device 0 on.
std::vector<std::string> simulated_cards();
bool wants_slabs();
bool insists_on_pages();
bool wants_guards();
bool allows_watch();
size_t device_limit(size_t device_memory);
size_t pinned_limit(size_t host_memory);
size_t overflow(size_t device_memory);
// For sleepers' bytes that host memory can't take. Empty if there is none.
std::string swap_folder();
// Where the processes of this user meet. None if this one is to run alone.
std::optional<std::string> neighbours_folder();

}  // namespace vrampool::core::environment
