// PyTorch makes a few blocks at their first use and keeps them for everyone: cuBLAS's workspaces, the state
// of cuDNN's dropout, and the counters that all graphs' random numbers go by. In a region they could be
// discarded. Only the stack tells them from a tensor.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <mutex>
#include <span>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

namespace vrampool {

class ProcessWideBlocks {
 public:
  // A look at the stack takes longer than an allocation. A workspace has a caller of its own, so one look at
  // each caller will do. The others come by way of the dispatcher, as tensors do, and show only by their
  // sizes.
  [[gnu::noinline]] bool include_this_request(size_t size, void* caller) {
    constexpr size_t kMostRemembered = 4096, kLeastState = 64 << 10, kMostState = 16 << 20;
    constexpr int kFrames = 40;
    uintptr_t key =
        reinterpret_cast<uintptr_t>(caller) * 31 + (size >= kLeastState && size <= kMostState ? size : 0);
    if (std::lock_guard lock(mutex_); size != sizeof(int64_t) && ordinary_.contains(key)) return false;
    void* frames[kFrames];
    std::span stack(frames, backtrace(frames, kFrames));
    if (std::ranges::any_of(stack, [&](void* code) { return makes_them(code); })) return true;
    std::lock_guard lock(mutex_);
    if (ordinary_.size() == kMostRemembered) ordinary_.clear();
    ordinary_.insert(key);
    return false;
  }

 private:
  bool makes_them(void* code) {
    constexpr std::string_view kMakers[] = {"CUDABlas", "CUDAGraph13capture_begin", "register_graph",
                                            "register_generator_state", "init_dropout_state"};
    if (std::lock_guard lock(mutex_); known_.contains(code)) return known_[code];
    Dl_info found{};  // takes the loader's lock, and searches every symbol
    std::string_view name = dladdr(code, &found) && found.dli_sname ? found.dli_sname : "";
    std::lock_guard lock(mutex_);
    return known_[code] =
               std::ranges::any_of(kMakers, [&](auto part) { return name.find(part) != name.npos; });
  }

  std::mutex mutex_;
  std::unordered_map<void*, bool> known_;
  std::unordered_set<uintptr_t> ordinary_;
};

}  // namespace vrampool
