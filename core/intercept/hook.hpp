// How a hook comes to stand in for one of the driver's functions.
#pragma once

#include <array>
#include <string_view>

#include "driver/cuda/cuda_driver.hpp"
#include "process/process.hpp"

namespace vrampool::core::watch {

// One call of the program's.
class Call {
 public:
  const bool is_per_thread;
  const void* const return_address;

  template <class PassOn>
  Call(bool per_thread, const void* caller, const PassOn& pass_on)
      : is_per_thread(per_thread),
        return_address(caller),
        closure_(&pass_on),
        invoke_([](const void* closure) { return (*static_cast<const PassOn*>(closure))(); }) {}

  // Hands it to the driver, as it came.
  CUresult pass_on() { return *(result_ = invoke_(closure_)); }
  CUresult pass_on_once() { return result_ ? *result_ : pass_on(); }

  // The stream that this call means by a handle.
  Stream stream(CUstream handle) const {
    return handle ? reinterpret_cast<Stream>(handle) : is_per_thread ? kPerThreadStream : kLegacyStream;
  }

 private:
  const void* closure_;
  CUresult (*invoke_)(const void*);
  std::optional<CUresult> result_;
};

// For arguments that a hook only passes on. Passing more than a function takes does no harm.
using Word = uintptr_t;

struct Hook {
  // Without a suffix. One that ends in * stands for all that begin so.
  std::string_view name;
  // The address to hand out in place of this one of the driver's.
  void* (*bind)(void* real, bool is_per_thread);
  // It reads its arguments as CUDA 13 has them, from this version on. 0 if it suits any version.
  int since = 0;
};
using Hooks = std::vector<Hook>;

// Before this, sizes and addresses had 32 bits, and names had no _v2.
constexpr int kWideAddresses = 3020;

// The driver has several addresses for one name: by version, and by what stream 0 means. Each needs an entry
// of its own, since nothing else tells a hook where the call was going.
template <auto hook, size_t kEntries>
class Entries;

template <class... Arguments, CUresult (*hook)(Call&, Arguments...), size_t kEntries>
class Entries<hook, kEntries> {
 public:
  static void* bind(void* real, bool is_per_thread) {
    static constexpr auto entries = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array{enter<kIndex>...};
    }(std::make_index_sequence<kEntries>());
    std::lock_guard lock(mutex_);
    for (size_t index = 0; index < kEntries; ++index) {
      void* entry = reinterpret_cast<void*>(entries[index]);
      if (!targets_[index].real) targets_[index] = {real, is_per_thread};
      if (targets_[index].real == real || entry == real) return entry;
    }
    return real;
  }

 private:
  struct Target {
    void* real;
    bool is_per_thread;
  };

  template <size_t kIndex>
  static CUresult enter(Arguments... arguments) {
    return run(targets_[kIndex], __builtin_return_address(0), arguments...);
  }

  // Whatever fails on our side, the driver has the last word.
  [[gnu::noinline]] static CUresult run(const Target& target, const void* caller, Arguments... arguments) {
    auto pass_on = [&] { return reinterpret_cast<CUresult (*)(Arguments...)>(target.real)(arguments...); };
    if (process.is_forked()) return pass_on();
    Call call(target.is_per_thread, caller, pass_on);
    try {
      return hook(call, arguments...);
    } catch (const std::exception&) {
      return call.pass_on_once();
    }
  }

  static inline std::mutex mutex_;
  static inline Target targets_[kEntries] = {};
};

template <auto hook, size_t kEntries = 16>
constexpr auto to = Entries<hook, kEntries>::bind;

// The driver's own functions.
inline const CudaLibrary& cu() { return CudaLibrary::instance(); }

// Null if the thread has none, or CUDA has not started.
inline CUcontext current_context() {
  CUcontext context = nullptr;
  return cu().CtxGetCurrent(&context) == CUDA_SUCCESS ? context : nullptr;
}

// These two throw where the driver would fail the program's call too.
inline int current_device() {
  CUdevice device = 0;
  cu().check(cu().CtxGetDevice(&device), "cuCtxGetDevice");
  return device;
}
inline int device_of(CUcontext context) {
  PushedContext pushed(cu(), context);
  cu().check(pushed.result, "cuCtxPushCurrent");
  return current_device();
}

// Once CUDA has started. A profiler may call the driver from within one of the pool's own calls.
inline bool may_use_pools() {
  static const bool is_on_gpu = process.driver().name() == std::string_view("cuda");
  return is_on_gpu && !Contexts::is_in_scope();
}

// One list for each file of hooks.
Hooks allocation_hooks();
Hooks outside_hooks();
Hooks query_hooks();
Hooks legacy_ipc_hooks();
Hooks lifetime_hooks();
Hooks work_hooks();
Hooks room_hooks();

}  // namespace vrampool::core::watch
