// Fails the pool's Nth driver call, or its Nth allocation on the host.
#pragma once

#include <new>

#include "driver/simulated/simulated_driver.hpp"

namespace model {

using vrampool::core::SimulatedDriver;

class Fault {
 public:
  enum class Source { none, driver_error, driver_shortage, host_shortage };

  Fault() = default;
  Fault(Source source, uint64_t skipped, bool for_good)
      : source_(source), skipped_(skipped), count_(for_good ? UINT64_MAX : 1) {}

  void arm(SimulatedDriver& device) {
    if (source_ == Source::driver_error || source_ == Source::driver_shortage)
      device.fail_calls(skipped_, count_, source_ == Source::driver_shortage);
  }
  void disarm(SimulatedDriver& device) {
    device.fail_calls(0, 0, false);
    count_ = 0;
  }
  bool has_struck(SimulatedDriver& device) const { return has_struck_host_ || device.failures() > 0; }

  // The fault can strike only while one of these lives, so the test's own calls are spared.
  class Exposure {
   public:
    Exposure(Fault& fault, SimulatedDriver& device) : device_(device) {
      exposed_ = &fault;
      device.pause_failures(false);
    }
    ~Exposure() {
      exposed_ = nullptr;
      device_.pause_failures(true);
    }

   private:
    SimulatedDriver& device_;
  };

  static void before_host_allocation() {
    Fault* fault = exposed_;
    if (!fault || fault->source_ != Source::host_shortage || SimulatedDriver::is_in_call()) return;
    if (fault->skipped_ > 0) {
      --fault->skipped_;
    } else if (fault->count_ > 0) {
      --fault->count_;
      fault->has_struck_host_ = true;
      throw std::bad_alloc();
    }
  }

 private:
  static inline Fault* exposed_ = nullptr;

  Source source_ = Source::none;
  uint64_t skipped_ = 0, count_ = 0;
  bool has_struck_host_ = false;
};

}  // namespace model
