// The watch on the driver's calls: hooks that every library meets, whether it has an adapter or not.
#pragma once

#include <string>
#include <vector>

#include "driver/driver.hpp"

namespace vrampool::core::watch {

// Throws the reason why it would be left out. Changes nothing, and does not start CUDA.
void check();
// As check(), but then it begins, for good.
void start();
bool is_on();

// From now on, plain device allocations come from the pool too.
void pool_everything();
bool pools_everything();

// What others have from the driver, by the shared object that asked.
struct Outside {
  std::string name;
  size_t bytes, peak;
};
std::vector<Outside> outside(Kind kind, int device);

}  // namespace vrampool::core::watch
