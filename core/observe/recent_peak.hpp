// The most that was in use during the last second, with no timer. A peak can end only at a free, so the clock
// is read once for each page's worth of frees, and only in a process that shares.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/coarse_clock.hpp"
#include "base/sizes.hpp"

namespace vrampool::core {

class RecentPeak {
 public:
  // Nothing is known of the second before, so this stands for it.
  void start(size_t at_most) {
    if (step_ != kStep) note(at_most);
    until_look_ = step_ = kStep;
  }

  void note_free(size_t size, size_t in_use_after) {
    if ((until_look_ -= static_cast<int64_t>(size)) < 0) [[unlikely]]
      look(in_use_after);
  }

  // To within a page, and an eighth of a second. 0 if nothing was freed in that time.
  size_t bytes() const {
    size_t most = 0;
    for (int64_t now = tick(); const Slot& slot : slots_)
      if (now - slot.tick <= kTicksInASecond) most = std::max(most, slot.bytes);
    return most;
  }

 private:
  static constexpr int64_t kStep = 4 * kMiB, kNever = INT64_MAX / 2, kTicksInASecond = 8;
  struct Slot {
    int64_t tick = 0;
    size_t bytes = 0;
  };

  static int64_t tick() { return coarse_nanoseconds() / (kNanosecondsInASecond / kTicksInASecond); }

  // No more can have been in use since the last look than what is now, and all that was freed.
  [[gnu::noinline]] void look(size_t in_use) {
    if (step_ == kStep) note(in_use + static_cast<size_t>(step_ - until_look_));
    until_look_ = step_;
  }

  void note(size_t bytes) {
    int64_t now = tick();
    Slot& slot = slots_[static_cast<size_t>(now) % slots_.size()];
    slot = {now, slot.tick == now ? std::max(slot.bytes, bytes) : bytes};
  }

  int64_t until_look_ = kNever, step_ = kNever;
  std::array<Slot, 2 * kTicksInASecond> slots_{};
};

}  // namespace vrampool::core
