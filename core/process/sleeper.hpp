// Puts the process, or named regions, to sleep, and wakes them. Any thread may call it. It never needs the
// GIL while it keeps anyone waiting, since a thread that holds the GIL may be among them.
#pragma once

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
  size_t bytes_asleep(int device) const;
  // Since the last call that was inside the gate, or the last wake. What that queued may still be running.
  Seconds idle_time() const { return gate_.since_last_work(); }

  // Around every call that queues GPU work. Wakes the process first, and throws if it finds no room in time.
  void begin_work() {
    if (!gate_.try_enter()) [[unlikely]]
      wake({.is_for_process = true, .timeout = kPatienceOfWork}, true);
  }
  void end_work() { gate_.leave(); }

  // Refuses an address in a region that sleeps. Call it inside the gate.
  void require_awake(Address inside) const;

  void forget_other_threads();

 private:
  // A launch that fails ends most programs, so it is worth a wait.
  static constexpr Seconds kPatienceOfWork{10};

  using Clock = std::chrono::steady_clock;

  const char* await_queued_work(Clock::time_point deadline, const SleepOrder& order);
  const char* try_to_sleep(const SleepOrder& order, Clock::time_point deadline);
  bool move_off_card(const SleepOrder& order, Clock::time_point deadline);
  void wake(const WakeOrder& order, bool then_enter);
  std::vector<Move> all_regions() const;
  void set_shut(bool is_shut);

  Process& process_;
  Gate gate_;
  std::mutex mutex_;  // for each try, and never while a provider is asked
  std::atomic<bool> is_asleep_ = false;
};

}  // namespace vrampool::core
