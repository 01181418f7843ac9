// The part of an out-of-memory message that names the other processes on the card.
#pragma once

#include <map>

#include "neighbours/call.hpp"

namespace vrampool::core {

// A process on the card that has answered.
struct Neighbour {
  Call call;
  Holding holding;
};

// By door, those that have let an appeal down, with their reason if they gave one.
using Refusals = std::map<std::string, std::string>;

// Whole sentences, or nothing.
std::string describe_holders(const std::vector<Neighbour>& neighbours, const std::vector<Call>& silent,
                             const Refusals& refusals);

}  // namespace vrampool::core
