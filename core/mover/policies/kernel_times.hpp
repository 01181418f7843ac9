// Tells the kernels that read each byte once from those that read it again and again. Only timing can: a pair
// of events goes round a kernel's first few launches on the card, and round each that uses blocks in host
// memory.
#pragma once

#include <cmath>
#include <deque>
#include <unordered_map>

#include "mover/mover.hpp"

namespace vrampool::core {

// What a launch names.
struct Launch {
  uintptr_t kernel = 0;
  size_t bytes = 0, off_card = 0;
  size_t newly_visited = 0;  // the part of `off_card` that the launch before, of this kernel, did not name
  Pool* pool = nullptr;      // of one of its blocks
};

// Under the pools' locks.
class KernelTimes {
 public:
  struct Timing {
    Launch launch;
    OwnedEvent start, end;
    uint64_t key = 0;
    double last_seconds = 0;  // of its kernel
  };

  bool is_worth_timing(const Launch& launch) const;
  void add(Timing timing);
  // Takes in those that have finished. Returns the seconds that they lost to the bus.
  double collect(Mover& mover);
  // How many copies of a block take as long as this kernel's visit to it over the bus. None until that is
  // safe to say.
  std::optional<double> passes_of(const Mover& mover, const Launch& launch) const;
  // The same, if it has been seen there lately.
  std::optional<double> measured_passes_of(const Mover& mover, const Launch& launch) const;
  // Ample for the timed launches that are under way. It has a bound, since one may have been waiting for a
  // peer. It needs no lock.
  std::chrono::microseconds expected_wait() const {
    return std::chrono::microseconds(std::llround(2e6 * std::min(seconds_under_way_.load(), 5.0)));
  }

 private:
  struct Kernel {
    std::optional<double> seconds_per_byte_on_card{};
    double seconds_on_bus = 0, bytes_on_bus = 0;  // of its last few visits
    uint32_t timed_on_card = 0, timed_on_bus = 0, under_way = 0;
    double last_seconds = 0;
    double is_forgotten_after = 0;  // seconds of paging
  };
  uint64_t key_of(const Launch& launch) const;
  double take_in(const Timing& timing, double seconds, const Mover& mover);

  std::unordered_map<uint64_t, Kernel> kernels_;
  std::deque<Timing> under_way_;
  std::atomic<double> seconds_under_way_ = 0;
  uint64_t last_key_ = 0;
};

}  // namespace vrampool::core
