// The pools' side of PyTorch's allocator. PyTorch calls it with or without the GIL.
#pragma once

#include "vrampool/detail/torch_hooks.hpp"

namespace vrampool::core {

TorchHooks& torch_hooks();

}  // namespace vrampool::core
