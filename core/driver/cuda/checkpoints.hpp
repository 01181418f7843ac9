// The driver's checkpoint of this very process, which takes its contexts off the card.
#pragma once

#include <atomic>

#include "driver/cuda/cuda_library.hpp"

namespace vrampool::core {

class Checkpoints {
 public:
  // The driver takes a checkpoint of some processes that it can't restore. It holds for good.
  static void rule_out(const char* reason) { obstacle_ = reason; }
  static constexpr const char* kShares = "it has shared GPU memory or events with another process";

  static void take();
  static void restore(bool (*wait_for_room)());

  // For a hook on the driver's ioctl. A restore that runs out of memory can never be tried again, so each
  // allocation that the kernel refuses during one is repeated here, before the driver hears of it.
  static int control(int file, unsigned long request, void* argument);
  // Of the allocations that have come that way.
  static uint64_t allocations_seen() { return allocations_seen_; }
  // The driver's own, which does the work.
  static bool is_restoring_thread();

 private:
  static inline std::atomic<const char*> obstacle_ = nullptr;
  static inline std::atomic<bool (*)()> wait_for_room_ = nullptr;
  static inline std::atomic<uint64_t> allocations_seen_ = 0;
  static inline std::atomic<int> restoring_thread_ = 0;
};

}  // namespace vrampool::core
