// PyTorch makes a few blocks at their first use and keeps them for everyone: cuBLAS's workspaces, and the
// counters that all graphs' random numbers go by. In a region they would sleep with it, under other work.
// Only the stack tells them from a tensor.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <mutex>
#include <span>
#include <string_view>
#include <unordered_map>

namespace vrampool {

class ProcessWideBlocks {
 public:
  [[gnu::noinline]] bool include_this_request(size_t size) {
    // A workspace comes straight from the allocator, and a counter by way of the dispatcher.
    constexpr int kShallow = 7, kDeep = 40;
    void* frames[kDeep];
    int count = backtrace(frames, size == sizeof(int64_t) ? kDeep : kShallow);
    return std::ranges::any_of(std::span(frames, count), [&](void* code) { return makes_them(code); });
  }

 private:
  bool makes_them(void* code) {
    constexpr std::string_view kMakers[] = {"CUDABlas", "CUDAGraph13capture_begin", "register_graph",
                                            "register_generator_state"};
    if (std::lock_guard lock(mutex_); known_.contains(code)) return known_[code];
    Dl_info found{};  // takes the loader's lock, and searches every symbol
    std::string_view name = dladdr(code, &found) && found.dli_sname ? found.dli_sname : "";
    std::lock_guard lock(mutex_);
    return known_[code] =
               std::ranges::any_of(kMakers, [&](auto part) { return name.find(part) != name.npos; });
  }

  std::mutex mutex_;
  std::unordered_map<void*, bool> known_;
};

}  // namespace vrampool
