#include "interpreter/errand.hpp"

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "interpreter/gil.hpp"

namespace vrampool::python {
namespace {

using namespace std::chrono_literals;

// Python hands the GIL over every 5 ms, unless native code holds it. Emptying a cache waits for the GPU.
constexpr auto kWaitForGil = 1s, kWaitForTask = 10s;
constexpr auto kStep = 50ms;

std::atomic<bool> has_ended = false;
// Threads that have not got the GIL yet.
std::atomic<int> starting = 0;
// Errands that were given up on, and are still stuck. Another would only get stuck beside them.
std::atomic<int> overdue = 0;

struct Errand {
  enum class State { waiting, running, done, abandoned };

  // False if it was abandoned.
  bool advance(State next) {
    std::lock_guard lock(mutex);
    if (state == State::abandoned) return false;
    state = next;
    changed.notify_one();
    return true;
  }

  void run() {
    GilHeld held;
    --starting;
    if (advance(State::running)) result = task();
    if (!advance(State::done)) --overdue;
  }

  std::function<bool()> task;
  bool result = false;
  State state = State::waiting;
  std::mutex mutex;
  std::condition_variable changed;
};

}  // namespace

bool run_errand(std::function<bool()> task) {
  using State = Errand::State;
  auto errand = std::make_shared<Errand>();
  errand->task = std::move(task);
  ++starting;
  if (overdue > 0 || has_ended) return --starting, false;
  try {
    std::thread([errand] { errand->run(); }).detach();
  } catch (const std::system_error&) {
    return --starting, false;
  }
  std::unique_lock lock(errand->mutex);
  // In steps, since an interpreter that exits leaves the task where it is.
  auto reaches = [&](State state, std::chrono::milliseconds patience) {
    for (; errand->state < state && patience > 0ms && !has_ended; patience -= kStep)
      errand->changed.wait_for(lock, kStep, [&] { return errand->state >= state; });
    return errand->state >= state;
  };
  if (reaches(State::running, kWaitForGil) && reaches(State::done, kWaitForTask)) return errand->result;
  errand->state = State::abandoned;
  ++overdue;
  return false;
}

void end_errands() {
  has_ended = true;
  // Bounded, since a forked child inherits the count but not the threads.
  for (int waits = 0; starting > 0 && waits < 100; ++waits) {
    GilReleased released;
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace vrampool::python
