// What the pager tells the user, each thing once.
#pragma once

#include <bitset>

#include "mover/mover.hpp"
#include "mover/standstill.hpp"
#include "pool/messages.hpp"

namespace vrampool::core {

// Under the pools' locks.
class Notices {
 public:
  void (*warn)(const std::string& text) = nullptr;

  void note_overflow(const Mover& mover) {
    for (Pool* pool : mover.pools()) {
      const Budget& budget = mover.budget_of(*pool);
      int device = pool->setting().device;
      if (!warn || budget.overflow_limit == 0 || budget.ledger.overflow == 0 || has_overflowed_[device])
        continue;
      has_overflowed_[device] = true;
      warn(title_of(pool->setting()) + " is full at " +
           format_size(std::min(budget.limit, budget.ledger.on_card() + mover.room_on_card(*pool))) +
           ", and has begun to overflow into host memory. Moving blocks back and forth takes time");
    }
  }

  // Seconds of the bus alone, since host pages are made only once.
  void note_paging(const Mover& mover, double seconds) {
    constexpr double kLongEnough = 3;
    if (has_told_of_paging_ || !warn || seconds == 0) return;
    if (seconds_ == 0) began_ = Clock::now();
    lacking_ = std::max(lacking_, mover.sum_of(&Ledger::overflow));
    if ((seconds_ += seconds) < kLongEnough) return;
    has_told_of_paging_ = lacking_ > 0 && Clock::now() - began_ < std::chrono::duration<double>(2 * seconds_);
    if (has_told_of_paging_)
      warn("this program spends most of its time paging between the card and host memory. " +
           format_size(lacking_) + " more on the card would end that");
    seconds_ = 0, lacking_ = 0;
  }

 private:
  std::bitset<environment::kMostDevices> has_overflowed_;
  bool has_told_of_paging_ = false;
  // Since the last look.
  Clock::time_point began_;
  double seconds_ = 0;
  size_t lacking_ = 0;
};

}  // namespace vrampool::core
