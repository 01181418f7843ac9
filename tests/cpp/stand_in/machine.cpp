// Starting the driver, and what every call does.
#include "machine.hpp"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>

#include "base/environment.hpp"

namespace stand_in {
namespace {

// As with the real driver, a forked child can't use what its parent started.
std::atomic<bool> is_usable = false;

void open_gates() {
  std::erase_if(machine->delays, [](const Delay& delay) {
    if (machine->queues.has_finished(delay.end)) return true;
    if (delay.polls_left > 0 && !(delay.gate && *delay.gate)) return false;
    machine->queues.wait_on_host(delay.end);
    return true;
  });
}

CUresult result_of(const std::function<void()>& body) try {
  body();
  return CUDA_SUCCESS;
} catch (CUresult result) {
  return result;
} catch (const core::Error& error) {
  return error.status == VRAMPOOL_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

Machine* machine = nullptr;

Machine::Machine(int device_count, size_t bytes_each)
    : memory(device_count, bytes_each, core::environment::simulated_cards()) {
  for (int device = 0; device < device_count; ++device) {
    CUmemoryPool pool = pools.add({device});
    devices.push_back({&contexts.emplace_back(Context{device, true}), pool, pool});
  }
}

void misuse(const std::string& what) {
  std::fprintf(stderr, "the stand-in driver was misused: %s\n", what.c_str());
  std::abort();
}

CUresult call(const std::function<void()>& body) {
  if (!is_usable) return CUDA_ERROR_NOT_INITIALIZED;
  std::unique_lock lock(machine->mutex);
  open_gates();
  CUresult result = result_of(body);
  if (!machine->queues.violations.empty()) misuse(machine->queues.violations.front());
  auto callbacks = std::exchange(machine->callbacks, {});
  lock.unlock();
  for (const auto& callback : callbacks) callback();
  return result;
}

}  // namespace stand_in

using namespace stand_in;

CUresult cuInit(unsigned flags) {
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  static std::once_flag once;
  std::call_once(once, [] {
    machine = new Machine(core::environment::simulated_devices(), core::environment::simulated_memory());
    pthread_atfork(nullptr, nullptr, [] { is_usable = false; });
    is_usable = true;
  });
  return is_usable ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int* version) {
  return result_of([&] { output(version) = 13000; });
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  thread_local char text[32];
  std::snprintf(text, sizeof text, "CUDA_ERROR_%d", error);
  return result_of(
      [&] { output(name) = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : text; });
}

CUresult cuGetErrorString(CUresult, const char** meaning) {
  return result_of([&] { output(meaning) = "from the stand-in driver"; });
}
