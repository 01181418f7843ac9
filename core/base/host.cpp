#include "base/host.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <optional>
#include <vector>

#include "base/error.hpp"
#include "base/sizes.hpp"

namespace vrampool::core::host {
namespace {

// For whatever the process and its neighbours do next.
constexpr size_t kLeftAlone = 256 * kMiB;

// The one after this word, or else the first.
std::optional<size_t> number_in(const std::string& path, const std::string& name = "") {
  std::ifstream file(path);
  for (std::string word; word != name && file >> word;) continue;
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct Cgroup {
  std::string folder;
  bool is_v2;

  std::optional<size_t> limit() const {
    return number_in(folder + (is_v2 ? "/memory.max" : "/memory.limit_in_bytes"));
  }
  // Less the page cache, which the kernel drops first.
  size_t usage() const {
    size_t bytes = number_in(folder + (is_v2 ? "/memory.current" : "/memory.usage_in_bytes")).value_or(0);
    for (std::string list : {"active_file", "inactive_file"})
      bytes -=
          std::min(bytes, number_in(folder + "/memory.stat", is_v2 ? list : "total_" + list).value_or(0));
    return bytes;
  }
};

// The process's own, and those above them.
std::vector<Cgroup> cgroups() {
  std::vector<Cgroup> found;
  std::ifstream lines("/proc/self/cgroup");
  for (std::string line; std::getline(lines, line);) {
    bool is_v2 = line.starts_with("0::");
    if (!is_v2 && line.find(":memory:") == line.npos) continue;
    std::string path = line.substr(line.find(':', line.find(':') + 1) + 1);
    for (;; path.resize(path.rfind('/'))) {
      found.push_back({(is_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory") + path, is_v2});
      if (path.find('/') == path.npos) break;
    }
  }
  return found;
}

}  // namespace

size_t total_memory() {
  size_t bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
  for (const Cgroup& group : cgroups()) bytes = std::min(bytes, group.limit().value_or(SIZE_MAX));
  return bytes;
}

size_t available_memory() {
  std::optional<size_t> kibibytes = number_in("/proc/meminfo", "MemAvailable:");
  return kibibytes ? *kibibytes * 1024 : total_memory();
}

size_t room_to_lock() {
  size_t bytes = available_memory();
  for (const Cgroup& group : cgroups())
    if (std::optional<size_t> limit = group.limit())
      bytes = std::min(bytes, *limit - std::min(*limit, group.usage()));
  return bytes - std::min(bytes / 2, kLeftAlone);
}

void require_room_to_lock(size_t bytes) {
  static std::mutex mutex;
  static size_t unasked = 0;
  std::lock_guard lock(mutex);
  if (unasked < bytes) unasked = std::min(room_to_lock(), std::max(bytes, kLeftAlone));
  if (unasked < bytes)
    throw Error(VRAMPOOL_OUT_OF_MEMORY, "the host or its container can spare only " + format_size(unasked));
  unasked -= bytes;
}

}  // namespace vrampool::core::host
