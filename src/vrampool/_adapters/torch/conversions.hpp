// Between PyTorch's types and those of the hooks.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>

#include "vrampool/detail/torch_hooks.hpp"

namespace vrampool {

// PyTorch never destroys its own streams. Their ids are 0 or odd; an external stream's is its address.
inline TorchStream for_pool(c10::cuda::CUDAStream stream) {
  if (stream.id() == 0) return {nullptr, true, stream.device_index()};
  return {stream.stream(), (stream.id() & 1) != 0, stream.device_index()};
}

inline void add_to_stat(c10::CachingAllocator::Stat& stat, TorchAmount amount, TorchAmount at_reset) {
  stat.current += static_cast<int64_t>(amount.now);
  stat.peak += static_cast<int64_t>(amount.peak);
  stat.allocated += static_cast<int64_t>(amount.ever - at_reset.ever);
  stat.freed += static_cast<int64_t>(amount.ever - amount.now - (at_reset.ever - at_reset.now));
}

}  // namespace vrampool
