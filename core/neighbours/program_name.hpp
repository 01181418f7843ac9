// What a user would call a process.
#pragma once

#include <string>

namespace vrampool::core {

// Its program, or for Python the script or the module. Empty if /proc has no such entry.
std::string program_name(const std::string& entry);

}  // namespace vrampool::core
