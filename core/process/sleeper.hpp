// Puts the process, or named regions, to sleep, and wakes them. Any thread may call it. It never needs the
// GIL while it keeps anyone waiting, since a thread that holds the GIL may be among them.
#pragma once

#include <map>
#include <mutex>

#include "process/gate.hpp"
#include "sleep/moves.hpp"

namespace vrampool::core {

class Process;

using Seconds = std::chrono::duration<double>;

struct SleepOrder {
  std::vector<RegionId> regions{};  // with none, the whole process
  std::vector<RegionId> discarded{};
  Seconds timeout{30};
  // It gives up at once if there has been work within so long.
  Seconds idle_for{0};
  // Called now and then during a wait, with no lock held. It may throw.
  void (*heed_signals)() = nullptr;
};

struct WakeOrder {
  std::vector<RegionId> regions{};  // with none, all that sleeps
  // Then the regions that were put to sleep by name sleep on.
  bool is_for_process = false;
  Seconds timeout{0};
  void (*heed_signals)() = nullptr;
};

class Sleeper {
 public:
  explicit Sleeper(Process& process) : process_(process) {}

  // If either throws, nothing has changed. A wake with no room asks the providers.
  void sleep(const SleepOrder& order);
  void wake(const WakeOrder& order) { wake(order, false); }

  // The whole process, so that its next work will wake it.
  bool is_asleep() const { return is_asleep_; }
  // Since the last call that was inside the gate, or the last wake. What that queued may still be running.
  Seconds idle_time() const { return gate_.since_last_work(); }

  void note_work() { gate_.note_work(); }

  // Around every call that queues GPU work. Wakes the process first, and throws if it finds no room in time.
  void begin_work() {
    if (!try_begin_work()) [[unlikely]]
      wake({.is_for_process = true, .timeout = kPatienceOfWork, .heed_signals = heed_signals_in_work}, true);
  }
  // False while it is asleep, or on its way in either direction.
  bool try_begin_work() { return gate_.try_enter(); }
  void end_work() { gate_.leave(); }

  // Set by the Python module.
  std::atomic<void (*)()> heed_signals_in_work = nullptr;

  // Refuses an address in a region that sleeps. Call it inside the gate.
  void require_awake(Address inside) const;

  void forget_other_threads();

 private:
  // A launch that fails ends most programs, so it is worth a wait.
  static constexpr Seconds kPatienceOfWork{10};
  // While the room is with a neighbour that will sleep once it is idle.
  static constexpr Seconds kPatienceInQueue{300};

  using Clock = std::chrono::steady_clock;
  using Appeals = std::map<Pool*, std::unique_ptr<Appeal>>;
  struct Needs {
    std::vector<std::pair<Pool*, size_t>> bytes;
    uint64_t wakes_before;
  };

  const char* await_queued_work(Clock::time_point deadline, const SleepOrder& order);
  const char* try_to_sleep(const SleepOrder& order, Clock::time_point deadline);
  bool move_off_card(const SleepOrder& order, Clock::time_point deadline);
  void wake(const WakeOrder& order, bool then_enter);
  Appeals take_turns() const;
  // None once it has woken. Only the last try throws for lack of room.
  enum class Try { on_card, with_overflow, last };
  std::optional<Needs> try_to_wake(const WakeOrder& order, bool then_enter, Try how);
  bool make_room(const Needs& needs, Appeals& appeals) const;
  std::vector<Move> all_regions() const;
  void set_shut(bool is_shut);

  Process& process_;
  Gate gate_;
  std::mutex mutex_;  // for each try, and never while a provider is asked
  std::atomic<bool> is_asleep_ = false;
  std::atomic<uint64_t> wakes_ = 0;
};

}  // namespace vrampool::core
