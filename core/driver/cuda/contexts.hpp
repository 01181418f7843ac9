// The contexts of the process. The pool works in each device's primary one, but its memory serves any other
// that the program makes, as PyCUDA and OpenMM do.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "driver/cuda/cuda_library.hpp"
#include "driver/driver.hpp"

namespace vrampool::core {

class PushedContext {
 public:
  // Does nothing for null.
  PushedContext(const CudaLibrary& cu, CUcontext context)
      : result(context ? cu.CtxPushCurrent(context) : CUDA_SUCCESS), cu_(cu), pushed_(context && !result) {}
  PushedContext(const PushedContext&) = delete;
  ~PushedContext() {
    if (CUcontext context = nullptr; pushed_) cu_.CtxPopCurrent(&context);
  }

  const CUresult result;

 private:
  const CudaLibrary& cu_;
  const bool pushed_;
};

// One that the primary context's events don't cover, as they do green ones. Our events in it end with it.
class SeparateContext {
 public:
  SeparateContext(const CudaLibrary& cu, CUcontext context, uint32_t as_number, int on_device)
      : handle(context), number(as_number), device(on_device), cu_(cu) {}

  static bool means_gone(CUresult result) {
    return result == CUDA_ERROR_CONTEXT_IS_DESTROYED || result == CUDA_ERROR_INVALID_CONTEXT ||
           result == CUDA_ERROR_DEINITIALIZED;
  }

  // Runs the call with this context current, unless it is gone.
  template <class Call>
  CUresult run(Call call) const {
    std::lock_guard lock(mutex);
    if (!is_alive()) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    PushedContext pushed(cu_, handle);
    return pushed.result ? pushed.result : call();
  }
  bool is_alive() const { return is_alive_; }
  // For the watch. `end` makes the program's call, during which CUDA forbids any other, and says if it ended.
  template <class End>
  bool end_by(End end) const {
    std::lock_guard lock(mutex);
    if (end()) is_alive_ = false;
    return !is_alive_;
  }

  const CUcontext handle;
  const uint32_t number;
  const int device;
  // Held during each of our calls on it.
  mutable std::recursive_mutex mutex;

 private:
  const CudaLibrary& cu_;
  mutable std::atomic<bool> is_alive_ = true;
};
using SeparatePtr = std::shared_ptr<const SeparateContext>;

class Contexts {
 public:
  Contexts(const CudaLibrary& cu, int devices, std::string watch_obstacle)
      : cu_(cu),
        watch_obstacle_(std::move(watch_obstacle)),
        primaries_(static_cast<size_t>(devices)),
        lives_(primaries_.size()) {}

  // Creates it if need be.
  CUcontext primary(int device);
  bool is_in_use(int device);
  bool primary_is_active(int device) const;
  // Whether nothing but this device's primary context is known to run.
  bool is_alone(int device) const;

  // Drops our hold on a primary context, ahead of a call that may end it. Returns it, or null if we had none.
  CUcontext let_go(int device);
  // Our events and streams have gone with it.
  void note_end(int device);
  uint32_t life_of(int device) const { return lives_[device].load(std::memory_order_acquire); }
  // Meanwhile this thread's scopes start no context. Pages can be given back without one.
  void without_context(const std::function<void()>& action);

  // As Driver's.
  int enter(int device);
  void leave(int token) noexcept;
  uint32_t notice_caller() {
    CUcontext current = nullptr;
    cu_.CtxGetCurrent(&current);
    if (current == only_context_.load(std::memory_order_relaxed)) [[likely]]
      return 0;
    return notice_caller(current);
  }
  bool knows_stream(uint64_t id) const {
    return seen_streams_[id % kSeenStreams].load(std::memory_order_acquire) == id;
  }
  void notice_stream(CUstream stream, uint64_t id);

  // What an open DeviceScope has covered up, if that is another context on its device. Else null.
  CUcontext of_caller() const;
  // Meanwhile a default stream is the caller's.
  PushedContext for_stream(Stream stream) const {
    return {cu_, stream <= kPerThreadStream ? of_caller() : nullptr};
  }
  // Null for a primary or green context.
  SeparatePtr as_separate(CUcontext context) { return context ? notice(context).separate.lock() : nullptr; }
  // Those that were noticed, and are not known to be gone.
  std::vector<SeparatePtr> separate();

 private:
  static constexpr size_t kSeenStreams = 256;

  struct Known {
    uint32_t number = 0;
    int device = 0;
    std::weak_ptr<const SeparateContext> separate;
  };

  uint32_t notice_caller(CUcontext current);
  CUcontext context_of(CUstream stream);
  Known notice(CUcontext context);
  Known examine(CUcontext context, uint64_t id);
  bool is_primary(CUcontext context) const;
  bool is_green() const;

  const CudaLibrary& cu_;
  const std::string watch_obstacle_;
  // The first primary context, for as long as no other kind has been seen.
  std::atomic<CUcontext> only_context_ = nullptr;
  std::atomic<bool> has_seen_others_ = false;
  std::atomic<uint64_t> seen_streams_[kSeenStreams] = {};  // by id, so that their contexts are asked for once
  std::vector<std::atomic<CUcontext>> primaries_;
  std::vector<std::atomic<uint32_t>> lives_;  // how often each has ended

  std::recursive_mutex mutex_;
  std::map<std::pair<CUcontext, uint64_t>, Known> known_;  // with their ids, since handles are recycled
  std::vector<SeparatePtr> separate_;
};

}  // namespace vrampool::core
