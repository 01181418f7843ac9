// The beginnings and ends of captures, streams and contexts.
#include "driver/cuda/events.hpp"
#include "intercept/blocks.hpp"
#include "intercept/books.hpp"
#include "intercept/room.hpp"
#include "intercept/work/arguments.hpp"
#include "intercept/work/work.hpp"
#include "process/reports.hpp"

namespace vrampool::core::watch {
namespace {

CUresult begin_capture(Call& call, CUstream handle, Word, Word, Word, Word, Word, Word, Word) {
  Stream stream = call.stream(handle);
  // Asking a capturing stream for its context would invalidate the capture that it is in.
  CUstreamCaptureStatus status{};
  if (stream == kLegacyStream || cu().StreamIsCapturing(as_stream(stream), &status) || status)
    return call.pass_on();
  CUcontext context = nullptr;
  if (cu().StreamGetCtx(as_stream(stream), &context)) context = current_context();
  // A wake makes calls that a capture forbids, so it comes first.
  return as_work(call, names_nothing, [&] {
    reports::begin_capture(stream, device_of(context), reinterpret_cast<uintptr_t>(context),
                           [&] { return call.pass_on() == CUDA_SUCCESS; });
    return call.pass_on_once();
  });
}

CUresult end_capture(Call& call, CUstream handle, Word, Word, Word) {
  reports::end_capture(call.stream(handle), [&] { call.pass_on(); });
  return call.pass_on_once();
}

CUresult create_stream(Call& call, CUstream* handle, Word, Word) {
  CUresult result = pass_on_with_room(call, Kind::device, current_device(), 0);
  if (result == CUDA_SUCCESS && process.has_driver() && may_use_pools())
    reports::after_creating_stream(call.stream(*handle));
  return result;
}

CUresult destroy_stream(Call& call, CUstream handle) {
  Stream stream = call.stream(handle);
  if (stream <= kPerThreadStream || !process.has_driver() || !may_use_pools()) return call.pass_on();
  reports::destroy_stream(stream, [&] { call.pass_on(); });
  return call.pass_on_once();
}

// The driver has freed what was allocated in it, and given that back to the card.
void clear_up_after(CUcontext context) {
  forget_kernels();
  std::vector<Allocation> allocations = books.take_all_of(context);
  if (!process.has_driver()) return;
  process.captures().end_watched_in(reinterpret_cast<uintptr_t>(context));
  contexts_of(process.driver()).without_context([&] {
    close_blocks_opened_in(context);
    std::set<int> devices;
    for (const Allocation& allocation : allocations) {
      if (allocation.source == Allocation::Source::driver) continue;
      give_to_pool(allocation, {});
      devices.insert(allocation.device);
    }
    for (int device : devices) process.pool(Kind::device, device).trim(Pool::Trim::to_floor_no_wait);
  });
}

// `is_gone` comes after the call.
bool end_context(Call& call, CUcontext context, const std::function<bool()>& is_gone = [] { return true; }) {
  auto end = [&] { return call.pass_on() == CUDA_SUCCESS && is_gone(); };
  if (!process.has_driver()) return end();
  reports::before_ending_context();
  for (const SeparatePtr& known : contexts_of(process.driver()).separate())
    if (known->handle == context) return known->end_by(end);
  return end();
}

CUresult destroy_context(Call& call, CUcontext context) {
  if (end_context(call, context)) clear_up_after(context);
  return call.pass_on_once();
}

// PyCUDA's way. It takes the current context, which ends if nobody else has attached to it.
CUresult detach_context(Call& call, CUcontext context) {
  if (end_context(call, context, [&] { return current_context() != context; })) clear_up_after(context);
  return call.pass_on_once();
}

// The pool takes one for separate if it first met it during a capture. Its memory is the primary context's.
CUresult destroy_green_context(Call& call, CUgreenCtx green) {
  if (CUcontext context = nullptr; cu().CtxFromGreenCtx(&context, green) == CUDA_SUCCESS)
    end_context(call, context);
  return call.pass_on_once();
}

bool is_active(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  return cu().DevicePrimaryCtxGetState(device, &flags, &active) == CUDA_SUCCESS && active;
}

// The driver has no other way to name it, and one that is active does not change.
CUcontext active_primary(CUdevice device) {
  CUcontext context = nullptr;
  cu().DevicePrimaryCtxRetain.or_throw(&context, device);
  cu().DevicePrimaryCtxRelease(device);
  return context;
}

void with_pools_locked(std::span<Pool* const> pools, const std::function<void()>& action) {
  if (pools.empty()) return action();
  pools[0]->with_ledger([&](Ledger&) { with_pools_locked(pools.subspan(1), action); });
}

// Makes a call that may end a primary context, without the pool's own hold on it in the way.
CUresult end_primary(Call& call, CUdevice device) {
  static std::mutex one_at_a_time;
  std::lock_guard lock(one_at_a_time);
  if (!is_active(device)) return call.pass_on();
  CUcontext context = active_primary(device);
  if (!process.has_driver()) {
    if (call.pass_on() == CUDA_SUCCESS && !is_active(device)) clear_up_after(context);
    return call.pass_on_once();
  }

  reports::before_ending_context();
  Contexts& contexts = contexts_of(process.driver());
  std::vector<Pool*> pools;
  process.for_each_pool([&](Pool& pool) { pools.push_back(&pool); });
  // In the order in which the mover takes them.
  std::ranges::stable_partition(pools, [](Pool* pool) { return pool->setting().is_device_memory(); });
  bool has_ended = false;
  with_pools_locked(pools, [&] {
    bool was_held = contexts.let_go(device);
    call.pass_on();
    if ((has_ended = !is_active(device)))
      contexts.note_end(device);
    else if (was_held)
      contexts.primary(device);
  });
  if (!has_ended) return call.pass_on_once();
  for (Pool* pool : pools)
    if (pool->has_slabs_of(device)) process.replace(*pool);
  contexts.without_context([] { forget_dead_slabs(process.driver()); });
  clear_up_after(context);
  if (Pool* pool = process.existing_pool(Kind::device, device))
    contexts.without_context([&] { pool->trim(Pool::Trim::to_floor_no_wait); });
  return call.pass_on_once();
}

CUresult reset_primary(Call& call, CUdevice device) {
  // While they can still be freed: the pool's pinned slabs would outlast their registration.
  if (Pool* pinned = process.existing_pool(Kind::pinned, 0); pinned && pinned->has_slabs_of(device))
    ignoring_failure([&] { pinned->trim(Pool::Trim::to_floor_no_wait); });  // the device may have faulted
  return end_primary(call, device);
}

// A program that has used the pool by name counts on it to keep the context, as any other library would.
CUresult release_primary(Call& call, CUdevice device) {
  bool is_in_use = process.has_driver() && (!may_use_pools() || process.any_pool([](Pool& pool) {
                     return pool.with_ledger([](const Ledger& ledger) {
                       for (size_t owner = 0; owner < process.owners.count(); ++owner)
                         if (ledger.by_owner[owner].blocks_ever > 0 && !process.owners.is_watched[owner])
                           return true;
                       return false;
                     });
                   }));
  return is_in_use ? call.pass_on() : end_primary(call, device);
}

}  // namespace

Hooks lifetime_hooks() {
  return {{"cuStreamBeginCapture*", to<begin_capture, 32>},
          {"cuStreamBeginRecapture*", to<begin_capture, 32>},
          {"cuStreamEndCapture*", to<end_capture>},
          {"cuStreamCreate", to<create_stream>},
          {"cuStreamCreateWithPriority", to<create_stream>},
          {"cuStreamDestroy", to<destroy_stream>},
          {"cuStreamDestroy_v2", to<destroy_stream>},
          {"cuCtxDestroy", to<destroy_context>},
          {"cuCtxDestroy_v2", to<destroy_context>},
          {"cuCtxDetach", to<detach_context>},
          {"cuGreenCtxDestroy", to<destroy_green_context>},
          {"cuDevicePrimaryCtxReset", to<reset_primary>},
          {"cuDevicePrimaryCtxReset_v2", to<reset_primary>},
          {"cuDevicePrimaryCtxRelease", to<release_primary>},
          {"cuDevicePrimaryCtxRelease_v2", to<release_primary>}};
}

}  // namespace vrampool::core::watch
