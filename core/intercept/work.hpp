// Calls that queue GPU work wake a sleeping process first, and keep it awake while they run.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

// The result for a call whose process can't wake. Passed on, it would fault.
[[gnu::cold]] CUresult refuse_work(const std::exception& cause) noexcept;

// A profiler or sanitizer works on its own memory, and may do so for the very calls that make a sleep.
[[gnu::cold]] bool comes_from_a_tool(const Call& call);

template <class PassOn>
CUresult as_work(const Call& call, PassOn pass_on) {
  if (!process.sleeper.try_begin_work()) [[unlikely]] {
    if (comes_from_a_tool(call)) return pass_on();
    try {
      process.sleeper.begin_work();
    } catch (const std::exception& error) {
      return refuse_work(error);
    }
  }
  Work work(std::adopt_lock);
  return pass_on();
}

}  // namespace vrampool::core::watch
