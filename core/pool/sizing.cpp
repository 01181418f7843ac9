// Sizing a pool from outside, and saying what it holds.
#include "pool/messages.hpp"
#include "pool/pool.hpp"

namespace vrampool::core {
namespace {

// A library's own cache waits for the device only if it has a whole segment to give back. Nobody can say
// whether it would have one now, so the wait has an end, which is later when more is at stake.
std::chrono::seconds patience_for(size_t bytes) {
  constexpr size_t kWorthOneSecond = 64 * kMiB, kMostSeconds = 30;
  return std::chrono::seconds(std::min(1 + bytes / kWorthOneSecond, kMostSeconds));
}

}  // namespace

void Pool::reserve(size_t bytes) {
  Lock lock(lock_);
  size_t step = arena_.growth_step(), limit = budget_.limit;
  if (bytes <= limit && limit >= step) bytes = std::min(bytes, round_down(limit, step));
  if (bytes > budget_.ledger.reserved) {
    DeviceScope scope = arena_.enter();
    Recount recount{*this};
    size_t missing = bytes - budget_.ledger.reserved, room = budget_.room();
    bool is_possible = missing <= room && (setting_.kind == Kind::managed || bytes <= setting_.capacity);
    if (!is_possible || !fits([&] { arena_.supply(); }) || !arena_.supply().grow(missing, room))
      report_shortage(bytes, std::nullopt);
  }
  budget_.floor = std::max(budget_.floor, bytes);
}

size_t Pool::limit() {
  Lock lock(lock_);
  return budget_.limit;
}

void Pool::set_limit(size_t bytes) {
  Lock lock(lock_);
  const Ledger& ledger = budget_.ledger;
  auto refuse_because = [&](const std::string& cause) {
    refuse("can't limit " + title_of(setting_) + " to " + format_size(bytes) + ": " + cause);
  };
  if (bytes < ledger.in_use) refuse_because(format_size(ledger.in_use) + " is in use. Free some first");
  if (bytes < budget_.floor)
    refuse_because("reserve() keeps " + format_size(budget_.floor) +
                   ". Call free_unused() first to undo that");
  size_t floor = std::min(budget_.floor, round_down(bytes, arena_.growth_step()));
  if (ledger.reserved > bytes) shrink(lock, bytes, floor, Trim::all);
  if (ledger.reserved > bytes)
    refuse_because(format_size(ledger.reserved) + " stays reserved after trimming, because live blocks" +
                   (floor ? ", graphs or reserve()" : " or graphs") + " hold parts of it. Free some first");
  budget_.limit = bytes;
  budget_.floor = std::min(budget_.floor, floor);
}

void Pool::trim(Trim how, size_t enough) {
  if (how != Trim::to_floor_no_wait) loans_.settle.load()();
  Lock lock(lock_);
  if (how == Trim::all) reclaimer_.await_dying_graphs(lock);
  size_t reserved = budget_.ledger.reserved;
  shrink(lock, reserved - std::min(reserved, enough), how == Trim::all ? 0 : budget_.floor, how);
  if (how == Trim::all) budget_.floor = 0;
  lock.unlock();
  if (how != Trim::to_floor_no_wait) loans_.settle.load()();
}

void Pool::shrink(Lock& lock, size_t target, size_t floor, Trim how) {
  if (!arena_.has_supply()) return;
  DeviceScope scope = arena_.enter();
  Recount recount{*this};
  // cuDNN's autotuner empties the cache again and again: don't stall it when there is nothing to gain.
  bool may_gain = budget_.ledger.reserved > std::max(budget_.ledger.in_use, floor);
  auto began = std::chrono::steady_clock::now();
  if (may_gain && how == Trim::to_floor) wait_as_a_cache_would(lock);
  if (may_gain && how == Trim::all) reclaimer_.wait_on_host(&lock, nullptr);
  if (may_gain) reclaimer_.settle();
  // The driver would wait without end to free a slab, and hold up every thread meanwhile.
  if (size_t slabs = may_gain && how != Trim::all ? arena_.supply().freeable_with_wait(floor) : 0) {
    bool is_idle = how == Trim::to_floor ? reclaimer_.wait_for_idle_device(began + patience_for(slabs), lock)
                                         : reclaimer_.wait_a_moment();
    if (!is_idle) return;
  }
  arena_.shrink(target, floor);
}

void Pool::wait_as_a_cache_would(Lock& lock) {
  arena_.lanes().release_dead_graphs(fences_.now());
  size_t pending = reclaimer_.pending(), step = arena_.growth_step();
  if (pending == 0) return;
  bool has_only_scraps =
      budget_.ledger.in_use > 0 && reclaimer_.uses.bytes() < step && !arena_.lanes().has_pending_range(step);
  if (has_only_scraps)
    reclaimer_.wait_a_moment();
  else
    reclaimer_.wait_until(std::chrono::steady_clock::now() + patience_for(pending), lock);
}

size_t Pool::pending_above_floor() {
  Lock lock(lock_);
  size_t reserved = budget_.ledger.reserved;
  return std::min(reclaimer_.pending(), reserved - std::min(reserved, budget_.floor));
}

size_t Pool::headroom(Owner owner) {
  size_t free = (DeviceScope(setting_.driver, setting_.device), setting_.driver.memory().free);
  Lock lock(lock_);
  return budget_.headroom(owner, free);
}

void Pool::open_to(int device) {
  Lock lock(lock_);
  arena_.open_to(device);
}

void Pool::fence_ahead() {
  Lock lock(lock_);
  if (budget_.ledger.reserved == budget_.ledger.in_use) return;
  DeviceScope scope = arena_.enter();
  reclaimer_.settle();
}

bool Pool::is_idle() {
  Lock lock(lock_);
  DeviceScope scope = arena_.enter();
  return reclaimer_.wait_a_moment();
}

Statistics Pool::statistics() {
  Lock lock(lock_);
  if (pending() > 0) {
    DeviceScope scope = arena_.enter();
    reclaimer_.settle();
  }
  const Ledger& ledger = budget_.ledger;
  Statistics statistics{ledger.reserved,    ledger.in_use,         pending(), ledger.peak_reserved,
                        ledger.peak_in_use, arena_.driver_calls(), {}};
  for (size_t owner = 0; owner < setting_.owners.count(); ++owner)
    if (const Usage& usage = ledger.by_owner[owner]; usage.blocks_ever > 0)
      statistics.by_owner.emplace_back(setting_.owners.name(static_cast<Owner>(owner)), usage.bytes);
  return statistics;
}

uint64_t Pool::driver_calls() {
  Lock lock(lock_);
  return arena_.driver_calls();
}

void Pool::recount() {
  size_t bytes = arena_.reserved();
  if (bytes == budget_.ledger.reserved) return;
  budget_.ledger.set_reserved(bytes);
  observers_.tell(&Observer::reserved, {setting_.kind, setting_.device, 0, bytes});
}

}  // namespace vrampool::core
