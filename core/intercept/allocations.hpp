// Device allocations by the driver's own calls, from the pool where that keeps their meaning.
#pragma once

#include "intercept/books.hpp"

namespace vrampool::core::watch {

// Of a pooled allocation that has been taken off the books.
void give_to_pool(const Allocation& allocation, StreamRef stream);

int device_of(Stream stream);
// None if it is no device's default pool.
std::optional<int> device_with_default(CUmemoryPool pool);

}  // namespace vrampool::core::watch
