// What the watch on the driver's calls needs of a real GPU's table. Each throws for any other.
#pragma once

#include "driver/cuda/contexts.hpp"

namespace vrampool::core {

Contexts& contexts_of(Driver& driver);
// cuMemFree would take this address, and free every block in the slab.
bool is_slab_of(Driver& driver, Address start);
// After a primary context has ended.
void forget_dead_slabs(Driver& driver);

}  // namespace vrampool::core
