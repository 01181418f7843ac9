#include "neighbours/answers.hpp"

#include "intercept/watch.hpp"
#include "neighbours/card_appeal.hpp"
#include "neighbours/program_name.hpp"

namespace vrampool::core {

using namespace std::chrono_literals;

Status Answers::tell(Doing doing) {
  if (name_.empty()) name_ = program_name("self");
  Status status;
  status.name = name_;
  status.shares = shares;
  status.is_giving = doing == Doing::giving;
  status.is_asleep = process.residency.is_asleep();
  if (!CardAppeal::is_any_under_way())
    status.idle_ms = static_cast<uint64_t>(
        std::max(0.0, Seconds(process.residency.gate.since_last_work()).count() * 1000));
  status.sleeps_after_ms = sleeps_after_ms;
  process.for_each_device_pool([&](Pool& pool) { status.cards.push_back(holding_of(pool, doing)); });
  return status;
}

Holding Answers::holding_of(Pool& pool, Doing doing) {
  int device = pool.setting().device;
  Memory& memory = memory_[device];
  // The pool may be waiting for a kernel. Its last figures must do then, and it offers nothing.
  std::optional<Glance> glance = pool.glance(memory.was_locked || doing != Doing::nothing ? 1ms : 100ms);
  memory.was_locked = !glance;
  if (glance) memory.last_glance = std::move(*glance);
  const Glance& seen = memory.last_glance;

  if (memory.uuid.empty()) memory.uuid = process.driver().uuid(device);
  Holding holding{
      memory.uuid, static_cast<uint64_t>(device), pool.setting().capacity, seen.reserved, seen.in_use,
      seen.asleep};
  for (const watch::Outside& other : watch::outside(Kind::device, device))
    if (other.bytes > 0) holding.outside.emplace_back(other.name, other.bytes);
  holding.by_library = seen.by_owner;
  holding.paging = seen.paging;
  bool is_able = !memory.was_locked && doing == Doing::nothing;
  if (is_able && shares && Clock::now() >= memory.offers_spare_from.load()) holding.spare = seen.spare;
  if (is_able && sleeps_after_ms != Status::kNever && !CardAppeal::is_any_under_way())
    holding.by_sleep = seen.by_sleep;
  return holding;
}

void Answers::carry_out(Say request, const std::string& card) {
  if (request == Say::give) return give(card);
  if (request == Say::trim) return trim();
  if (request == Say::wake) return process.sleeper.wake({.is_for_process = true});
  // Both end before the caller takes this process for stuck.
  if (request == Say::sleep) return void(process.sleep({.timeout = 5s}));
  uint64_t idle_ms = sleeps_after_ms;
  if (idle_ms == Status::kNever) refuse("it has not chosen to sleep for others");
  if (CardAppeal::is_any_under_way()) refuse("it is short of memory itself");
  process.sleep({.timeout = 500ms, .idle_for = Seconds(static_cast<double>(idle_ms) / 1000)});
}

uint64_t Answers::progress() { return CountedDriver::calls_of_all; }

void Answers::give(const std::string& card) {
  if (!shares) refuse("it does not share");
  process.for_each_device_pool([&](Pool& pool) {
    int device = pool.setting().device;
    if (process.driver().uuid(device) != card) return;
    if (!pool.give_spare()) memory_[device].offers_spare_from = Clock::now() + 1s;
  });
}

// As the libraries' own empty_cache() calls would, so what reserve() took stays, and no wait is without end.
void Answers::trim() {
  process.pressure.reclaim({Demand::kEveryDevice, Demand::kEverything, Cost::cache, true});
  process.for_each_pool([](Pool& pool) { pool.trim(Pool::Trim::to_floor); });
}

}  // namespace vrampool::core
