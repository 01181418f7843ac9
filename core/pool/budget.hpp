// How much a pool may hold, how much it must keep, and how much it does hold.
#pragma once

#include "observe/ledger.hpp"
#include "pool/setting.hpp"
#include "space/ranges.hpp"

namespace vrampool::core {

class Budget {
 public:
  explicit Budget(const PoolSetting& setting) : limit(setting.limit), setting_(setting) {}

  Ledger ledger;
  size_t limit;
  size_t floor = 0;  // what reserve() took
  std::atomic<size_t> overflow_limit = 0;
  size_t overflow_unasked = 0;  // up to this, the dearer remedies have been tried and did not do
  size_t promised = 0;          // to growth that is under way outside the lock

  bool owner_may_take(const Request& request) const {
    return ledger.allows(request.owner, round_up(request.size, kAlignment));
  }

  // Unused memory counts as the owner's, but for what the others may have left.
  bool growth_passes_own_limit(const Request& request) const {
    const Usage& own = ledger.by_owner[request.owner];
    if (own.limit == kNoLimit) return false;
    size_t unused = ledger.unused();
    for (const Usage& other : ledger.by_owner)
      if (&other != &own) unused -= std::min(unused, other.high_water - other.bytes);
    return own.bytes + unused + request.size > own.limit;
  }

  // False if no remedy could ever make room. Managed memory may exceed the device, if its user asks for that
  // with a limit.
  bool could_ever_serve(const Request& request, size_t size) const {
    bool is_oversubscribed = setting_.kind == Kind::managed && limit != kNoLimit;
    return size <= (is_oversubscribed ? limit : std::min(limit, setting_.capacity) + overflow_limit) &&
           request.size <= ledger.by_owner[request.owner].limit;
  }

  // A program that overflows has filled the card, and must still be able to load its kernels.
  size_t spared() const { return overflow_limit > 0 ? std::min(512 * kMiB, setting_.capacity / 128) : 0; }

  // The most that the pool may grow by. Needs a DeviceScope.
  size_t room() const {
    size_t most = limit;
    // Nothing tells how much of it is on the card already, so all of it counts against what is free. Taking
    // more can hang a GPU.
    if (setting_.kind == Kind::managed && limit == kNoLimit) most = setting_.driver.memory().free;
    if (overflow_limit > 0) {
      size_t free = setting_.driver.memory().free;
      most = std::min(most, ledger.on_card() + free - std::min(free, spared()));
    }
    most = std::min(most, kSizeBound / 2);
    return most - std::min(most, ledger.on_card() + promised);
  }
  // The same, but no more than the card has.
  size_t room_on_card() const { return std::min(room(), setting_.driver.memory().obtainable()); }
  size_t host_room() const { return overflow_limit - std::min<size_t>(overflow_limit, ledger.overflow); }

  // The most that one more block of this owner could have, with so much free on the card.
  size_t headroom(Owner owner, size_t free, size_t on_host = 0) const {
    const Usage& own = ledger.by_owner[owner];
    return std::min(std::min(limit, ledger.on_card() + free) + ledger.overflow + on_host - ledger.in_use,
                    own.limit - std::min(own.limit, own.bytes));
  }

 private:
  const PoolSetting& setting_;
};

}  // namespace vrampool::core
