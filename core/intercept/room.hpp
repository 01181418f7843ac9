// Makes room for the driver, which can't ask for what the pool holds unused.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

constexpr int kAnyDevice = -1;

// Passes on a call that takes so many bytes. While it runs out, unused memory goes back and it is repeated.
CUresult pass_on_with_room(Call& call, Kind kind, int device, size_t bytes);

}  // namespace vrampool::core::watch
