// The part of an out-of-memory message that names the other processes on the card.
#pragma once

#include "neighbours/call.hpp"

namespace vrampool::core {

// A process on the card that has answered.
struct Neighbour {
  Call call;
  Holding holding;
};

// Whole sentences, or nothing.
std::string describe_holders(const std::vector<Neighbour>& neighbours, const std::vector<Call>& silent);

}  // namespace vrampool::core
