// Starts the driver and the watch as WATCH says: "none", "watch" or "everything". With "linked", nothing but
// the first use of the pool starts the watch.
#pragma once

#include "driver/cuda/cuda_library.hpp"
#include "driver_calls.hpp"
#include "intercept/watch.hpp"
#include "process/process.hpp"

namespace watch = vrampool::core::watch;

inline const std::string mode = std::getenv("WATCH");
inline const bool is_watched = mode != "none", has_everything = mode == "everything";

inline CUcontext start(bool with_everything = has_everything) {
  if (!is_watched) setenv("VRAMPOOL_INTERCEPT", "0", 1);
  CHECK(vrampool::core::process.start_watch().empty() == is_watched);
  watch::pool_stream_ordered();
  if (with_everything) watch::pool_everything();
  SUCCEEDS(cuInit(0));
  return enter_primary();
}

inline size_t outside() {
  size_t bytes = 0;
  for (const auto& other : watch::outside(vrampool::core::Kind::device, 0)) bytes += other.bytes;
  return bytes;
}
