// Waking on request, or for the next work of a process that sleeps: all of it comes back, or none.
#include <cstdio>
#include <thread>

#include "mover/policies/sleeper.hpp"
#include "pool/messages.hpp"

namespace vrampool::core {
namespace {

using namespace std::chrono_literals;

// With what joins it to a sentence.
std::string holders_of(const auto& appeals) {
  std::string text;
  for (const auto& [pool, appeal] : appeals) text += appeal->holders();
  return text.empty() ? text : ". " + text.substr(0, text.size() - 2);
}

bool is_to_wake(const Range& block, const WakeOrder& order) {
  if (block.state != Range::State::live || (block.is_awake() && !block.sleeps_alone)) return false;
  if (!order.regions.empty()) return std::ranges::count(order.regions, block.region) > 0;
  // One that is in no region has spilled, and waits for its use.
  return !block.sleeps_alone || (block.region && !order.is_for_process);
}

bool has_graphs_to_wake(RegionId region, const WakeOrder& order) {
  return order.regions.empty() ? !order.is_for_process : std::ranges::count(order.regions, region) > 0;
}

[[noreturn]] void report_no_room(const Mover& mover, Pool& pool, size_t bytes) {
  const PoolSetting& setting = pool.setting();
  DeviceMemory card = (DeviceScope(setting.driver, setting.device), setting.driver.memory());
  throw Error(VRAMPOOL_OUT_OF_MEMORY,
              describe_no_room_to_return(bytes, card, setting, mover.budget_of(pool)));
}

void tell_of_failure(const Mover& mover, const Blocks& blocks, Owner owner) {
  std::map<std::pair<Pool*, RegionId>, std::pair<BlockAt, size_t>> by_region;
  for (BlockAt block : blocks)
    if (!block.range->is_awake())
      by_region.try_emplace({block.pool, block.range->region}, block, 0).first->second.second +=
          block.range->size;
  for (const auto& [region, sum] : by_region) mover.tell_of_failure(sum.first, sum.second, owner);
}

}  // namespace

void Sleeper::enter_gate() {
  // Most often it was closed for a move, which is over by the time that this thread has its turn.
  if (std::lock_guard turn(residency_.turn); residency_.gate.try_enter()) return;
  wake({.is_for_process = true, .timeout = kPatienceOfWork, .heed_signals = heed_signals_in_work}, true);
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
  residency_.for_each_pool([&](Pool& pool) {
    if (std::unique_ptr<Appeal> appeal = pool.has_any_away() ? pool.appeal() : nullptr)
      (appeals[&pool] = std::move(appeal))->take_turn();
  });
  return appeals;
}

auto Sleeper::try_to_wake(const WakeOrder& order, bool then_enter, Try how) -> std::optional<Needs> {
  // Beside work that goes on for longer, a region wakes where it lies, and comes back as it is used.
  constexpr Seconds kPatience{1};
  std::optional<Needs> needs;
  auto take_turn = [&](Stillness stillness) {
    Standstill turn(residency_);
    needs = wake_in_turn(order, how, stillness);
    turn.open_gate();
    // Before the next sleep can begin, or it might never get its turn.
    if (then_enter && !needs) residency_.gate.try_enter();
  };
  take_turn(then_enter ? Stillness::given_up : Stillness::wanted);
  auto wake_still = [&] { needs = wake_in_turn(order, how, Stillness::reached); };
  if (needs && needs->is_only_a_standstill &&
      at_standstill(residency_, after(kPatience), order.heed_signals, wake_still))
    take_turn(Stillness::given_up);
  if (!needs && order.regions.empty()) residency_.for_each_pool([](Pool& pool) { pool.regrow_to_floor(); });
  return needs;
}

auto Sleeper::wake_in_turn(const WakeOrder& order, Try how, Stillness stillness) -> std::optional<Needs> {
  Mover mover(residency_);
  if (stillness == Stillness::reached) mover.note_standstill();
  mover.map_where_they_lie(mover.stored_pages());
  Blocks blocks = mover.blocks_where([&](BlockAt block) { return is_to_wake(*block.range, order); });
  PageList pages =
      either(mover.pages_of(blocks),
             mover.pages_of_graphs([&](RegionId region) { return has_graphs_to_wake(region, order); }));
  if (order.regions.empty()) pages = either(pages, mover.stored_pages());
  Needs needs{{}, wakes_};
  for (const PageAt& page : pages) needs.bytes[page.pool] += page.record->is_asleep ? page.span.size : 0;
  // What lay in host memory before the process slept had no room then either.
  Blocks with_process = blocks;
  std::erase_if(with_process, [](BlockAt block) { return block.range->sleeps_alone; });
  PageList excused = only(mover.pages_of(with_process), is_on_host);
  try {
    Mover::Plan plan = mover.plan_return(pages);
    if (!mover.has_room_for(plan, how != Try::on_card, excused)) {
      Pool* pool =
          std::ranges::max_element(plan.without_room, {}, [](auto& lack) { return lack.second; })->first;
      report_no_room(mover, *pool, needs.bytes[pool]);
    }
    needs.is_only_a_standstill =
        stillness == Stillness::wanted && !mover.is_still() && std::ranges::any_of(pages, is_on_host);
    if (needs.is_only_a_standstill) return needs;
    mover.move_in(plan);
    mover.wake(pages, blocks);
  } catch (const Error& error) {
    if (error.status != VRAMPOOL_OUT_OF_MEMORY) throw;
    if (how != Try::last) return needs;
    tell_of_failure(mover, blocks, owner_of_wakes());
    throw;
  }
  for (BlockAt block : blocks) block.range->sleeps_alone = false;
  ++wakes_;
  if (order.regions.empty() && residency_.is_asleep()) {
    mover.set_process_asleep(false);
    residency_.gate.note_work();
  }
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

}  // namespace vrampool::core
