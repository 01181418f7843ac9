// This process among the others of its user. Any process asks when it is short. One that has joined answers
// too.
#pragma once

#include <optional>

namespace vrampool::core {

// From its first pool on, or from now if it has one. What was chosen in an earlier call stays chosen.
void join_neighbours(bool share, std::optional<double> sleep_when_idle);

}  // namespace vrampool::core
