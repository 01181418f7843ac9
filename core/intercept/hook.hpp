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
  // As the driver exports it, less any _ptsz or _ptds. With a * at the end it stands for all that begin so,
  // and with _* for every version of one function.
  std::string_view name;
  // Where the calls are to go that the driver would make through this slot.
  void* (*bind)(void* const* slot, bool is_per_thread);
};
using Hooks = std::vector<Hook>;

// Where each hook passes its calls on to.
inline auto& slots_behind_hooks = *new std::vector<std::atomic<void* const*>*>;

// What a call can do in the place of its hook, if `enter` says so. It must be one that can be made again when
// it has run out of memory.
struct NoShortcut {
  static bool enter() { return false; }
  static void leave() {}
};

// A hook serves several of the driver's functions. Each needs a stub of its own, since nothing else tells the
// hook where the call was going.
template <auto hook, size_t kStubs, class Shortcut>
class Stubs;

template <class... Arguments, CUresult (*hook)(Call&, Arguments...), size_t kStubs, class Shortcut>
class Stubs<hook, kStubs, Shortcut> {
 public:
  static void* bind(void* const* slot, bool is_per_thread) {
    static constexpr auto stubs = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array{stub<kIndex>...};
    }(std::make_index_sequence<kStubs>());
    if (bound_ == kStubs) refuse("the driver has more functions of one kind than vrampool has hooks for");
    are_per_thread_[bound_] = is_per_thread;
    slots_[bound_].store(slot, std::memory_order_release);
    slots_behind_hooks.push_back(&slots_[bound_]);
    return reinterpret_cast<void*>(stubs[bound_++]);
  }

 private:
  [[gnu::always_inline]] static CUresult call_driver(void* const* slot, Arguments... arguments) {
    return reinterpret_cast<CUresult (*)(Arguments...)>(__atomic_load_n(slot, __ATOMIC_RELAXED))(
        arguments...);
  }

  template <size_t kIndex>
  static CUresult stub(Arguments... arguments) {
    // Before any other read: nothing else orders a thread that was already running after the watch's start.
    void* const* slot = slots_[kIndex].load(std::memory_order_acquire);
    if (!Shortcut::enter())
      return run(slots_[kIndex], are_per_thread_[kIndex], __builtin_return_address(0), arguments...);
    CUresult result = call_driver(slot, arguments...);
    Shortcut::leave();
    if (result != CUDA_ERROR_OUT_OF_MEMORY) [[likely]]
      return result;
    CUresult second = run(slots_[kIndex], are_per_thread_[kIndex], __builtin_return_address(0), arguments...);
    return second == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ? result : second;  // by the first try
  }

  // Whatever fails on our side, the driver has the last word. The slot may change while a hook waits.
  [[gnu::noinline]] static CUresult run(std::atomic<void* const*>& slot, bool is_per_thread,
                                        const void* caller, Arguments... arguments) {
    auto pass_on = [&] { return call_driver(slot.load(std::memory_order_acquire), arguments...); };
    if (OwnCall::is_under_way() || process.is_forked()) return pass_on();
    Call call(is_per_thread, caller, pass_on);
    try {
      return hook(call, arguments...);
    } catch (const std::exception&) {
      return call.pass_on_once();
    }
  }

  static inline size_t bound_ = 0;
  static inline std::atomic<void* const*> slots_[kStubs] = {};
  static inline bool are_per_thread_[kStubs] = {};
};

template <auto hook, size_t kStubs = 8, class Shortcut = NoShortcut>
constexpr auto to = Stubs<hook, kStubs, Shortcut>::bind;

// The driver's own functions, past the hooks.
inline const CudaLibrary& cu() { return CudaLibrary::instance(); }

// Null if the thread has none, or CUDA has not started.
inline CUcontext current_context() {
  CUcontext context = nullptr;
  return cu().CtxGetCurrent(&context) == CUDA_SUCCESS ? context : nullptr;
}

// These two throw where the driver would fail the program's call too.
inline int current_device() {
  CUdevice device = 0;
  cu().CtxGetDevice.or_throw(&device);
  return device;
}
inline int device_of(CUcontext context) {
  PushedContext pushed(cu(), context);
  check_call(pushed.result, "cuCtxPushCurrent");
  return current_device();
}

// Once CUDA has started.
inline bool may_use_pools() {
  static const bool is_on_gpu = process.driver().name() == std::string_view("cuda");
  return is_on_gpu;
}

// Throws the reason why this process must keep its context. The first call sends every call of the driver
// through the doorway, which no other process has to pay for.
void prepare_for_checkpoint();

// One list for each file of hooks.
Hooks allocation_hooks();
Hooks outside_hooks();
Hooks query_hooks();
Hooks exposure_hooks();
Hooks legacy_ipc_hooks();
Hooks lifetime_hooks();
Hooks launch_hooks();
Hooks graph_hooks();
Hooks copy_hooks();
Hooks room_hooks();
Hooks sharing_hooks();

}  // namespace vrampool::core::watch
