// Calls that queue GPU work are inside the gate while they run, and tell the pager what they name.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

// The result for a call whose memory can't wake. Passed on, it would fault.
[[gnu::cold]] CUresult refuse_work(const std::exception& cause) noexcept;

// A profiler or sanitizer works on its own memory, and may do so for the very calls that make a move.
[[gnu::cold]] bool comes_from_a_tool(const Call& call);

constexpr auto names_nothing = [](Names&) {};

// `name` is called only while something is off the card.
template <class Name, class PassOn>
CUresult as_work(const Call& call, Name name, PassOn pass_on) {
  if (!process.residency.gate.try_enter()) [[unlikely]] {
    if (comes_from_a_tool(call)) return pass_on();
    try {
      process.sleeper.enter_gate();
    } catch (const std::exception& error) {
      return refuse_work(error);
    }
  }
  WorkScope work(process.residency, std::adopt_lock);
  std::unique_ptr<Pager::Lap> lap;
  try {
    lap = process.pager.prepare_for(name);
  } catch (const std::exception& error) {
    return refuse_work(error);
  }
  return pass_on();
}

// Tells the log which stream got the work too, if anyone is keeping it. With no stream, it may be any.
template <class Name, class PassOn>
CUresult queue(Call& call, std::optional<Stream> stream, Name name, PassOn pass_on) {
  return as_work(call, name, [&] {
    CUresult result = pass_on();
    if (process.work_log.is_kept() && result == CUDA_SUCCESS) [[unlikely]]
      process.work_log.note(stream);
    return result;
  });
}

}  // namespace vrampool::core::watch
