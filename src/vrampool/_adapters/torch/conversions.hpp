// Between PyTorch's types and those of the hooks.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include "vrampool/detail/torch_hooks.hpp"

namespace vrampool {

// PyTorch never destroys its own streams. Their ids are 0 or odd; an external stream's is its address.
inline TorchStream for_pool(c10::cuda::CUDAStream stream) {
  if (stream.id() == 0) return {nullptr, true, stream.device_index()};
  return {stream.stream(), (stream.id() & 1) != 0, stream.device_index()};
}

}  // namespace vrampool
