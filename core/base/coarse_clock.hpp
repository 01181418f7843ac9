// A clock for hot paths: it costs a few nanoseconds, and is right to within some milliseconds.
#pragma once

#include <time.h>

#include <cstdint>

namespace vrampool::core {

constexpr int64_t kNanosecondsInASecond = 1'000'000'000;

inline int64_t coarse_nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * kNanosecondsInASecond + now.tv_nsec;
}

// At a steady rate that is not known here, with no call.
inline uint64_t processor_ticks() {
#if defined(__aarch64__)
  uint64_t ticks;
  asm volatile("mrs %0, cntvct_el0" : "=r"(ticks));
  return ticks;
#else
  return __builtin_ia32_rdtsc();
#endif
}

}  // namespace vrampool::core
