// What this process tells its neighbours, and what it does for them.
#pragma once

#include <atomic>

#include "neighbours/protocol.hpp"
#include "process/process.hpp"

namespace vrampool::core {

class Answers {
 public:
  // What the program has chosen.
  std::atomic<bool> shares = false;
  std::atomic<uint64_t> sleeps_after_ms = Status::kNever;

  enum class Doing { nothing, giving, other };
  // For the listener's thread alone.
  Status tell(Doing doing);
  // On one thread at a time. Throws its reason for a refusal.
  void carry_out(Say request, const std::string& card);
  // Changes while a request gets on.
  static uint64_t progress();

 private:
  using Clock = std::chrono::steady_clock;

  struct Memory {
    std::string uuid;
    Glance last_glance;
    bool was_locked = false;
    // Memory that could not be given is not offered again at once. Else each of a neighbour's tries would
    // wait.
    std::atomic<Clock::time_point> offers_spare_from = Clock::time_point();
  };

  Holding holding_of(Pool& pool, Doing doing);
  void give(const std::string& card);
  void trim();

  std::string name_;
  Memory memory_[Process::kMostDevices];
};

}  // namespace vrampool::core
