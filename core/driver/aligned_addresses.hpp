// Host addresses with more alignment than mmap gives.
#pragma once

#include <sys/mman.h>

#include "base/sizes.hpp"
#include "driver/driver.hpp"

namespace vrampool::core {

constexpr int kEmptyMapping = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

inline void* as_pointer(Address address) { return reinterpret_cast<void*>(address); }

// With nothing behind them. 0, with errno set, if the system refuses.
inline Address reserve_aligned(size_t size, size_t alignment) {
  void* wide = mmap(nullptr, size + alignment, PROT_NONE, kEmptyMapping, -1, 0);
  if (wide == MAP_FAILED) return 0;
  Address first = reinterpret_cast<Address>(wide), start = round_up(first, alignment);
  if (start > first) munmap(wide, start - first);
  munmap(as_pointer(start + size), first + alignment - start);
  return start;
}

}  // namespace vrampool::core
