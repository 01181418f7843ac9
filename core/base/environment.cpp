#include "base/environment.hpp"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include "base/error.hpp"
#include "base/sizes.hpp"

namespace vrampool::core::environment {
namespace {

bool is_second_choice(const char* name, const std::string& usual, const std::string& other) {
  std::string value = variable(name);
  if (!value.empty() && value != usual && value != other)
    refuse(std::string(name) + " must be " + usual + " or " + other + ", not " + in_quotes(value));
  return value == other;
}

size_t size_variable(const char* name, size_t otherwise, std::optional<size_t> whole = {}) {
  std::string value = variable(name);
  try {
    return value.empty() ? otherwise : parse_size(value, whole);
  } catch (const Error& error) {
    refuse(std::string(name) + ": " + error.what());
  }
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool wants_simulated_device() { return is_second_choice("VRAMPOOL_BACKEND", "cuda", "simulated"); }
bool wants_slabs() { return is_second_choice("VRAMPOOL_MAPPING", "pages", "slabs"); }
bool insists_on_pages() { return variable("VRAMPOOL_MAPPING") == "pages"; }

bool wants_guards() { return is_second_choice("VRAMPOOL_DEBUG", "0", "1"); }

bool allows_watch() { return !is_second_choice("VRAMPOOL_INTERCEPT", "1", "0"); }

size_t device_limit(size_t device_memory) {
  return size_variable("VRAMPOOL_LIMIT", VRAMPOOL_NO_LIMIT, device_memory);
}

size_t pinned_limit(size_t host_memory) {
  return size_variable("VRAMPOOL_PINNED_LIMIT", host_memory / 2, host_memory);
}

size_t overflow(size_t device_memory) { return size_variable("VRAMPOOL_OVERFLOW", 0, device_memory); }

std::string swap_folder() { return variable("VRAMPOOL_SWAP_DIR"); }

// Not under TMPDIR or XDG_RUNTIME_DIR, which differ between a user's shells, services and jobs.
std::optional<std::string> neighbours_folder() {
  std::string value = variable("VRAMPOOL_NEIGHBOURS");
  if (value == "0") return std::nullopt;
  if (value.empty() || value == "1") return "/tmp/vrampool-" + std::to_string(geteuid());
  if (!value.starts_with('/'))
    refuse("VRAMPOOL_NEIGHBOURS must be 0, 1 or a folder's absolute path, not " + in_quotes(value));
  return value;
}

std::vector<std::string> simulated_cards() {
  std::vector<std::string> files;
  std::istringstream list(variable("VRAMPOOL_SIMULATED_CARDS"));
  for (std::string file; std::getline(list, file, ':'); files.push_back(file))
    if (std::ranges::count(files, file) || files.size() == kMostDevices)
      refuse("VRAMPOOL_SIMULATED_CARDS must name at most 64 files, and each only once");
  return files;
}

int simulated_devices() {
  int shared = static_cast<int>(simulated_cards().size());
  std::string value = variable("VRAMPOOL_SIMULATED_DEVICES");
  if (value.empty()) return std::max(1, shared);
  int count = 0;
  const char* end = value.data() + value.size();
  if (std::from_chars(value.data(), end, count).ptr != end || count < 1 || count > kMostDevices)
    refuse("VRAMPOOL_SIMULATED_DEVICES must be a number from 1 to 64, not " + in_quotes(value));
  return std::max(count, shared);
}

size_t simulated_memory() {
  size_t bytes = size_variable("VRAMPOOL_SIMULATED_MEMORY", 80 * 1024 * kMiB);
  if (bytes < 4 * kMiB || bytes > 4 * kMiB * kMiB)
    refuse("VRAMPOOL_SIMULATED_MEMORY must be from 4MiB to 4TiB");
  return bytes;
}

}  // namespace vrampool::core::environment
