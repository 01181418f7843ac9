#include "neighbours/answers.hpp"

#include "driver/cuda/checkpoints.hpp"
#include "intercept/watch.hpp"
#include "neighbours/card_appeal.hpp"
#include "neighbours/program_name.hpp"

namespace vrampool::core {

using namespace std::chrono_literals;

constinit std::atomic<void (*)()> Answers::after_sleep = +[] {};

Status Answers::tell(Doing doing) {
  if (name_.empty()) name_ = program_name("self");
  Status status;
  status.name = name_;
  status.shares = shares;
  status.is_giving = doing == Doing::giving;
  status.is_asleep = process.residency.is_asleep();
  status.is_deep = process.sleeper.checkpoint.is_taken();
  status.is_paused = process.residency.is_paused;
  status.waits_since = status.is_paused ? 0 : Place::since();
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

  Holding holding{process.driver().uuid(device),
                  static_cast<uint64_t>(device),
                  pool.setting().capacity,
                  seen.reserved,
                  seen.in_use,
                  seen.asleep};
  for (const watch::Outside& other : watch::outside(Kind::device, device))
    if (other.bytes > 0) holding.outside.emplace_back(other.name, other.bytes);
  holding.by_library = seen.by_owner;
  holding.paged_in = seen.paging.in, holding.paged_out = seen.paging.out;
  holding.paging_ns = static_cast<uint64_t>(seen.paging.seconds * 1e9);
  holding.wanted = Place::want_on(device).bytes, holding.has_hope = Place::want_on(device).has_hope;
  bool is_able = !memory.was_locked && doing == Doing::nothing;
  if (is_able && shares && Clock::now() >= memory.offers_spare_from.load()) holding.spare = seen.spare;
  bool takes_turns = sleeps_after_ms != Status::kNever;
  if (is_able && takes_turns && (Place::since() || !CardAppeal::is_any_under_way()))
    holding.by_sleep = seen.by_sleep;
  // Else sleepers that wait to wake could keep each other from it with their contexts.
  bool is_willing =
      takes_turns || (Place::since() && process.residency.is_asleep() && !process.residency.is_paused);
  if (is_willing && !Doorway::is_closed() && Clock::now() >= offers_context_from_.load()) {
    holding.by_deep_sleep = Checkpoint::likely_size(pool);
    for (const auto& [name, bytes] : holding.outside) holding.by_deep_sleep += bytes;
  }
  return holding;
}

std::string Answers::carry_out(Say request, const std::string& card) {
  Sleeper& sleeper = process.sleeper;
  switch (request) {
    case Say::give:
      return give(card), "";
    case Say::yield:
      return yield(), "";
    case Say::trim:
      return trim(), "";
    case Say::wake:
      if (process.residency.is_paused) refuse("it is paused, until `vrampool resume`");
      return sleeper.wake({.is_for_process = true}), "";
    case Say::hold:
    case Say::step:
    case Say::nudge:
      process.require_watch_to_sleep();
      return sleeper.hold(request != Say::hold, request == Say::nudge ? 1ms : 100ms), "";
    default:
      return sleep(request);
  }
}

void Answers::let_go(Say request) {
  if (request == Say::resume) is_pausing_ = false, process.residency.is_paused = false;
  process.sleeper.end_hold();
}

std::string Answers::sleep(Say request) {
  is_pausing_ = request == Say::pause;
  // It ends before the caller takes this process for stuck.
  Sleeper::Stayed stayed = process.sleep({.timeout = 5s, .pauses = request == Say::pause});
  after_sleep.load()();
  if (request == Say::pause && !is_pausing_) let_go(Say::resume), refuse("it has been resumed meanwhile");
  std::string words;
  for (const auto& [reason, bytes] : stayed)
    words += format_size(bytes) + " stays on the card for " + reason + ". ";
  if (std::string reason = request == Say::sleep ? "" : process.deepen_sleep(); !reason.empty())
    words += "Its context stays on the card: " + reason + ". ";
  process.sleeper.end_hold();
  return without_last_stop(words);
}

void Answers::yield() {
  uint64_t idle_ms = sleeps_after_ms;
  bool is_waiting = Place::since(), is_asleep = process.residency.is_asleep();
  if (idle_ms == Status::kNever && !(is_waiting && is_asleep))
    refuse("it has not chosen to sleep for others");
  if (!is_waiting && CardAppeal::is_any_under_way()) throw Busy("it is short of memory itself");
  if (is_asleep) {
    std::string reason = process.deepen_sleep();
    if (reason.empty()) return;
    offers_context_from_ = Clock::now() + 30s;
    throw Busy("its context stays on the card: " + reason);
  }
  try {
    process.sleep(
        {.timeout = 500ms, .idle_for = Seconds(is_waiting ? 0 : static_cast<double>(idle_ms) / 1000)});
  } catch (const Busy& error) {
    // What keeps it awake may last for as long as its wait, which is for the one that asks.
    if (is_waiting && Place::since()) refuse(std::string("it is waiting for room too, and ") + error.what());
    throw;
  }
  if (!is_waiting) Place::forget();
}

uint64_t Answers::progress() { return CountedDriver::calls_of_all + Checkpoints::allocations_seen(); }

void Answers::give(const std::string& card) {
  if (!shares) refuse("it does not share");
  if (Doorway::is_closed()) return;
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
