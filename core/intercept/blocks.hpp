// The pool's blocks as others see them: each like one allocation of cuMemAlloc's, whatever lies under it.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

struct SeenBlock {
  Address start;
  size_t size;
  Pool* pool;       // null if it is another process's
  uint64_t id = 0;  // of such a block
};

// None where the driver's own answers hold.
std::optional<SeenBlock> block_holding(Address address);
// Only those of a pool that has slept or overflowed. The driver may deny them, or take them for the host's.
std::optional<SeenBlock> block_off_card(Address address);
// Only those that were opened with a legacy handle.
std::optional<SeenBlock> opened_block_holding(Address address);
void close_blocks_opened_in(CUcontext ended);

}  // namespace vrampool::core::watch
