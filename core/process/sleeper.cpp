#include "process/sleeper.hpp"

#include <cstdio>
#include <thread>

#include "process/process.hpp"

namespace vrampool::core {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// An idle device that other processes use needs a while to say that it is idle.
constexpr Clock::duration kLeastWait = 100ms;
constexpr size_t kPinningThreads = 4;

constexpr const char* kCapture = "a graph is still being captured";
constexpr const char* kWork = "GPU work is still running";
constexpr const char* kCalls = "another thread is still in the middle of a call";

Clock::time_point after(Seconds timeout) {
  if (!(timeout.count() >= 0)) refuse("a timeout must be a number of seconds that is not negative");
  constexpr Seconds kForEver = 24h * 365 * 10;
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::min(timeout, kForEver));
}

bool has(const std::vector<RegionId>& regions, const Move& move) {
  return std::ranges::count(regions, move.region->id) > 0;
}

[[noreturn]] void give_up(const std::string& cause) {
  throw Error(VRAMPOOL_DRIVER_ERROR, "can't sleep: " + cause + ". Nothing has moved");
}

// With what joins it to a sentence.
std::string holders_of(const auto& appeals) {
  std::string text;
  for (const auto& [pool, appeal] : appeals) text += appeal->holders();
  return text.empty() ? text : ". " + text.substr(0, text.size() - 2);
}

}  // namespace

constinit thread_local int Gate::depth_ = 0;

std::vector<Move> Sleeper::all_regions() const {
  std::vector<Move> moves;
  process_.for_each_device_pool([&](Pool& pool) {
    for (Region* region : pool.regions()) moves.push_back({&pool, region});
  });
  return moves;
}

void Sleeper::set_shut(bool is_shut) {
  process_.for_each_device_pool([&](Pool& pool) { pool.set_shut(is_shut); });
}

void Sleeper::require_awake(Address inside) const {
  process_.for_each_device_pool([&](Pool& pool) {
    if (pool.may_be_off_card()) pool.require_awake(inside);
  });
}

// Running work may be waiting for a thread that the gate holds up, and a thread inside the gate for the GIL
// of one outside. So the gate closes only once the earlier work is done, and opens again if that was not
// enough.
void Sleeper::sleep(const SleepOrder& order) {
  Clock::time_point deadline = std::max(after(order.timeout), Clock::now() + kLeastWait);
  if (process_.is_forked()) process_.driver();  // which says why not
  process_.require_watch("can't sleep, since only the watch could wake it for its next work: ");
  if (!process_.has_driver()) return;
  if (Gate::has_this_thread()) give_up("this thread is in the middle of a call to the GPU");
  process_.for_each_device_pool([](Pool& pool) { pool.require_pages(); });
  auto settle_loans = [&] { process_.for_each_device_pool([](Pool& pool) { pool.settle_loans(); }); };
  settle_loans();

  for (Clock::duration turn = kLeastWait;;) {
    Clock::time_point began = Clock::now();
    const char* obstacle = await_queued_work(deadline, order);
    if (!obstacle) {
      Clock::time_point now = Clock::now();
      obstacle =
          try_to_sleep(order, now + std::max(kLeastWait, std::min(deadline - now, turn + 2 * (now - began))));
      if (!obstacle) return settle_loans();
      if (Clock::now() - now >= turn) turn *= 2;
    }
    if (Clock::now() >= deadline) give_up(obstacle + std::string(" at the end of the timeout"));
    std::this_thread::sleep_for(1ms);
    if (order.heed_signals) order.heed_signals();
  }
}

// Each returns what stood in the way, or null.
const char* Sleeper::await_queued_work(Clock::time_point deadline, const SleepOrder& order) {
  Driver& driver = process_.driver();
  int device = device_in_use(driver);
  if (!driver.has_context(device)) return nullptr;
  Fences fences(driver, process_.captures());
  if (!(DeviceScope(driver, device), fences.record())) return kCapture;
  for (int looks = 1; DeviceScope(driver, device), fences.poll(), fences.finished() == 0; ++looks) {
    if (Clock::now() >= deadline) return kWork;
    std::this_thread::sleep_for(looks < 100 ? 20us : 500us);
    if (order.heed_signals && looks % 200 == 0) order.heed_signals();
  }
  return nullptr;
}

const char* Sleeper::try_to_sleep(const SleepOrder& order, Clock::time_point deadline) {
  std::lock_guard lock(mutex_);
  bool closes = order.regions.empty() && !is_asleep_;
  auto open_unless_asleep = [&] {
    if (!closes) return;
    // A device that fails half way leaves some asleep, which work must not meet.
    is_asleep_ = is_asleep_ || process_.any_pool([](Pool& pool) { return pool.sleeps_with_process(); });
    if (is_asleep_) return;
    set_shut(false);
    gate_.open();
  };
  const char* obstacle = nullptr;
  try {
    if (closes) gate_.close();
    while (closes && !gate_.is_empty() && Clock::now() < deadline) std::this_thread::sleep_for(20us);
    if (closes && Clock::now() >= deadline) {
      obstacle = kCalls;
    } else {
      if (closes && idle_time() < order.idle_for) give_up("the process has been at work too lately");
      if (order.regions.empty()) set_shut(true);
      if (!move_off_card(order, deadline))
        obstacle = Clock::now() >= deadline ? kWork : process_.capture_is_open() ? kCapture : kCalls;
    }
  } catch (...) {
    open_unless_asleep();
    throw;
  }
  if (closes && !obstacle) is_asleep_ = true;
  open_unless_asleep();
  return obstacle;
}

bool Sleeper::move_off_card(const SleepOrder& order, Clock::time_point deadline) {
  std::vector<Move> chosen = all_regions(), awake;
  bool is_by_name = !order.regions.empty();
  for (Move& move : chosen) move.discards = has(order.discarded, move);
  std::erase_if(chosen,
                [&](const Move& move) { return is_by_name && !move.discards && !has(order.regions, move); });
  for (const Move& move : chosen) {
    if (Pool::is_asleep(*move.region)) continue;
    awake.push_back(move);
    move.region->sleeps_by_name = is_by_name;
  }
  if (!awake.empty()) {
    BackupStore store{process_.pool(Kind::pinned, 0), process_.owners.named("sleep"), kPinningThreads};
    if (!put_to_sleep(awake, store, deadline)) return false;
  }
  for (const Move& move : chosen) {
    if (move.discards) move.pool->discard(*move.region);
    move.region->sleeps_by_name |= is_by_name;
  }
  return true;
}

void Sleeper::wake(const WakeOrder& order, bool then_enter) {
  Clock::time_point began = Clock::now(), deadline = after(order.timeout);
  // A wake that had room and still failed lost it to another thread or process.
  constexpr int kMostRaces = 3;
  bool has_said_why = false;
  for (Clock::duration pause = 5ms;; pause = std::min<Clock::duration>(2 * pause, 50ms)) {
    Appeals appeals = take_turns();
    for (int races = 0; races <= kMostRaces; ++races) {
      std::optional<Needs> needs = try_to_wake(order, then_enter, Try::on_card);
      if (!needs) return;
      if (!make_room(*needs, appeals)) break;
    }
    bool is_late = Clock::now() >= deadline;
    bool may_get_help = std::ranges::any_of(appeals, [](auto& one) { return one.second->may_help_later(); });
    if ((is_late || !may_get_help) && !try_to_wake(order, then_enter, Try::with_overflow)) return;
    if (is_late) {
      bool is_queuing = then_enter && may_get_help && Clock::now() - began < kPatienceInQueue;
      try {
        if (!is_queuing) return void(try_to_wake(order, then_enter, Try::last));
      } catch (const Error& error) {
        throw Error(error.status, error.what() + holders_of(appeals));
      }
      if (!std::exchange(has_said_why, true))
        std::fprintf(stderr, "vrampool: waiting for room to wake%s\n", holders_of(appeals).c_str());
    }
    appeals.clear();
    std::this_thread::sleep_for(pause);
    if (order.heed_signals) order.heed_signals();
  }
}

// Else two processes that wake together could each take half of the room, and both fail.
auto Sleeper::take_turns() const -> Appeals {
  Appeals appeals;
  process_.for_each_device_pool([&](Pool& pool) {
    if (std::unique_ptr<Appeal> appeal = pool.may_be_off_card() ? pool.appeal() : nullptr)
      (appeals[&pool] = std::move(appeal))->take_turn();
  });
  return appeals;
}

auto Sleeper::try_to_wake(const WakeOrder& order, bool then_enter, Try how) -> std::optional<Needs> {
  std::lock_guard lock(mutex_);
  std::vector<Move> moves = all_regions();
  std::erase_if(moves, [&](const Move& move) {
    return !Pool::is_asleep(*move.region) || (order.is_for_process && move.region->sleeps_by_name) ||
           !(order.regions.empty() || has(order.regions, move));
  });
  try {
    wake_up(moves, how != Try::on_card);
  } catch (const Error& error) {
    if (error.status != VRAMPOOL_OUT_OF_MEMORY) throw;
    if (how != Try::last) return Needs{room_to_wake(moves), wakes_};
    for (const Move& move : moves) move.pool->note_failed_wake(*move.region, process_.owners.named("wake"));
    throw;
  }
  ++wakes_;
  if (order.regions.empty() && is_asleep_) {
    set_shut(false);
    is_asleep_ = false;
    gate_.note_work();
    gate_.open();
  }
  // Before the next sleep can begin, or it might never get its turn.
  if (then_enter) gate_.try_enter();
  return std::nullopt;
}

bool Sleeper::make_room(const Needs& needs, Appeals& appeals) const {
  bool has_room = true;
  for (auto [pool, bytes] : needs.bytes) {
    // Another thread may have done the waking, and then nobody else should suffer for it.
    auto still_needed = [&, first = bytes] { return wakes_ == needs.wakes_before ? first : 0; };
    has_room &= pool->make_room(still_needed, appeals.contains(pool) ? appeals[pool].get() : nullptr);
  }
  return has_room;
}

void Sleeper::forget_other_threads() {
  new (&mutex_) std::mutex;
  gate_.forget_other_threads();
  is_asleep_ = false;
}

}  // namespace vrampool::core
