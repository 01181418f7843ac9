// The one exception that the core throws. Each boundary turns it into its own kind of failure.
#pragma once

#include <stdexcept>
#include <string>

#include "vrampool.h"

namespace vrampool::core {

struct Error : std::runtime_error {
  Error(vrampool_status why, const std::string& message) : std::runtime_error(message), status(why) {}
  vrampool_status status;
};

// The same call may well succeed a little later.
struct Busy : Error {
  explicit Busy(const std::string& message) : Error(VRAMPOOL_DRIVER_ERROR, message) {}
};

[[noreturn, gnu::cold]] inline void refuse(const std::string& message) {
  throw Error(VRAMPOOL_INVALID_ARGUMENT, message);
}

// False if the action ran out of memory, which the pool has remedies for. Other failures pass through.
template <class Action>
bool fits(Action&& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    if (error.status != VRAMPOOL_OUT_OF_MEMORY) throw;
    return false;
  }
}

// For a step that a later one makes up for, or whose failure nobody can be told of.
template <class Action>
void ignoring_failure(Action&& action) {
  try {
    action();
  } catch (const std::exception&) {
  }
}

// Runs the action however its scope ends.
template <class Action>
struct Finally {
  Action action;
  ~Finally() { action(); }
};
template <class Action>
Finally(Action) -> Finally<Action>;

}  // namespace vrampool::core
