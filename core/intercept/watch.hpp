// The watch on the driver's calls: hooks that every library meets, whether it has an adapter or not.
// Process::start_watch() places them.
#pragma once

#include <string>
#include <vector>

#include "driver/driver.hpp"

namespace vrampool::core::watch {

// Whose calls to the driver the pool serves. Each holds from now on, and they add up.
// cuMemAllocAsync, of any library.
void pool_stream_ordered();
// That and cuMemAlloc, of any library.
void pool_everything();
// Both, of the library with this name in `by_library`.
void pool_library(const std::string& name);
bool pools_everything();

// Of kernels and graphs, to compare with a profiler's count.
uint64_t launches_seen();

// What others have from the driver, by the shared object that asked.
struct Outside {
  std::string name;
  size_t bytes, peak;
};
std::vector<Outside> outside(Kind kind, int device);

// For `vrampool run`, as the process ends: a line for each pool that was used, or had memory outside it. Tabs
// part the columns, and a pool that has paged has three more. It makes no driver call, and does nothing if
// the file is gone.
void append_usage(const std::string& path, const std::string& program);

}  // namespace vrampool::core::watch
