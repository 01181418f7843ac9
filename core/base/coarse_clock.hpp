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

}  // namespace vrampool::core
