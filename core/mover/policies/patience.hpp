// How long the pager waits for a standstill. Nothing tells long work from endless work, such as a posted
// receive that waits for this very thread. So work that has outlasted one wait is not waited for again, and
// waits that come to nothing take a tenth of the time at most.
#pragma once

#include "mover/standstill.hpp"

namespace vrampool::core {

// Under the residency's turn.
class Patience {
 public:
  static constexpr Clock::duration kMoment = std::chrono::milliseconds(2),
                                   kLeast = std::chrono::milliseconds(250), kMost = std::chrono::seconds(2);

  // `expected`: for the queued work whose length is known.
  bool reach(Standstill& standstill, const PoolSetting& setting, Clock::duration expected) {
    if (!setting.is_watched || Gate::depth() > 0 || !setting.captures.open().empty()) return false;
    DeviceScope scope(setting.driver, device_in_use(setting.driver));
    if (stuck_ && (stuck_->poll(), stuck_->finished() == 0)) return false;
    stuck_.reset();

    Clock::time_point began = Clock::now();
    bool is_patient = began >= impatient_until_;
    wait_ = std::max(wait_, kLeast);
    if (!standstill.reach(began + (is_patient ? wait_ + expected : kMoment))) {
      if (is_patient) wait_ = std::max(wait_ / 8 * 7, std::min(4 * (Clock::now() - began), kMost));
      return true;
    }
    if (is_patient) {
      impatient_until_ = Clock::now() + 9 * (Clock::now() - began);
      wait_ = std::min(2 * wait_, kMost);
    }
    Fences fences(setting.driver, setting.captures);
    if (fences.record()) stuck_.emplace(std::move(fences));
    return false;
  }

 private:
  std::optional<Fences> stuck_;  // work that outlasted a wait
  Clock::duration wait_{};
  Clock::time_point impatient_until_{};
};

}  // namespace vrampool::core
