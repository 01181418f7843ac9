// Points a loaded library's functions elsewhere, by changing addresses in memory. No machine code is patched.
#pragma once

#include <functional>

namespace vrampool::core::watch {

// Gives the address to hand out for an exported function. Its own leaves it alone.
using Replace = std::function<void*(const char* name, void* address)>;

// For dlsym, for libraries that are yet to be bound, and for those that are bound already. If this throws,
// nothing has changed.
void redirect_symbols(void* library, const Replace& replace);

}  // namespace vrampool::core::watch
