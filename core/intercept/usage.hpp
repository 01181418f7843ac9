// What a process under `vrampool run` reports as it ends.
#pragma once

#include <string>

namespace vrampool::core::watch {

// Appends a line for each pool that was used, or had memory outside it. Tabs part the columns, and a pool
// that has paged has three more. It makes no driver call, and does nothing if the file is gone.
void append_usage(const std::string& path, const std::string& program);

}  // namespace vrampool::core::watch
