// Moves regions off the card and back: all of them, on any number of devices, or none. The calls on pages,
// and the pinning of a first backup, run while other batches are being copied.
#pragma once

#include "pool/pool.hpp"

namespace vrampool::core {

struct Move {
  Pool* pool;
  Region* region;
  bool discards = false;
};

// Where the bytes are kept.
struct BackupStore {
  Pool& pinned;
  Owner owner;
  size_t threads;  // that pin new memory
};

// For regions that are awake. False, with nothing changed, if they are still in use at the deadline.
bool put_to_sleep(std::span<const Move> moves, const BackupStore& store, Pool::Deadline deadline);

// For regions that are asleep. It asks no provider, and if it throws, they all sleep on.
void wake_up(std::span<const Move> moves, bool may_overflow);

// What each pool needs for that.
std::vector<std::pair<Pool*, size_t>> room_to_wake(std::span<const Move> moves);

}  // namespace vrampool::core
