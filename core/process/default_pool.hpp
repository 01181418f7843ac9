// The driver's own pool, behind cudaMallocAsync. It keeps what was freed until someone synchronises.
#pragma once

#include "driver/driver.hpp"

namespace vrampool::core {

DefaultPoolUsage default_pool_usage(int device);
// False if a capture or, without `wait`, unfinished work was in the way.
bool trim_default_pool(int device, bool wait);
// From now on it gives memory back under pressure. The wait for the GPU runs inside `wrap_wait`.
void trim_default_pool_when_short(int device, void (*wrap_wait)(const std::function<void()>&));

}  // namespace vrampool::core
