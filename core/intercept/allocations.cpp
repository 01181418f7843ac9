// Device allocations by the driver's own calls, from the pool where that keeps their meaning.
#include "driver/cuda/events.hpp"
#include "driver/page_plans.hpp"
#include "intercept/books.hpp"
#include "intercept/room.hpp"
#include "intercept/waiting.hpp"

namespace vrampool::core::watch {
namespace {

using Source = Allocation::Source;
using Life = StreamRef::Life;

std::atomic<bool> has_stream_ordered = false, has_everything = false;

bool is_wanted_whole(const Asker& asker) { return pools_everything() || asker.is_chosen; }

// An unchanged program copies between devices with the plain call.
bool pages_allow_it() {
  static const bool allows = [] {
    try {
      return require_plain_copies(), true;
    } catch (const Error&) {
      return false;
    }
  }();
  return allows;
}

// None if it is for the driver to answer.
std::optional<CUresult> take_from_pool(Allocation wanted, StreamRef stream, CUdeviceptr* start) {
  if (wanted.size == 0 || wanted.asker->needs_the_driver || !may_use_pools() || !pages_allow_it()) return {};
  Pool& pool = process.pool(Kind::device, wanted.device);
  if (wanted.size > pool.setting().capacity) return {};
  try {
    bool was_sparing = std::exchange(Pressure::spares_garbage, true);
    Finally restore{[=] { Pressure::spares_garbage = was_sparing; }};
    std::optional<regions::Outside> outside;
    if (wanted.asker->stays_out_of_regions) outside.emplace();
    Request request{wanted.size, stream, wanted.asker->owner()};
    wanted.start = stream.is_named() ? pool.allocate_vouched(request) : pool.allocate(request);
  } catch (const Error& error) {
    // The driver may have a scrap left, but no limit would count that.
    // Nor would it be in the region.
    if (regions::current() && !wanted.asker->stays_out_of_regions) return CUDA_ERROR_OUT_OF_MEMORY;
    if (error.status == VRAMPOOL_OUT_OF_MEMORY && pool.limit() != kNoLimit) return CUDA_ERROR_OUT_OF_MEMORY;
    return {};
  }
  // It may be a segment of some library's cache, whose first array has the same address.
  if (wanted.source == Source::pool) pool.set_subdivided(wanted.start, true);
  books.add(wanted);
  *start = wanted.start;
  return CUDA_SUCCESS;
}

CUresult take_from_driver(Call& call, Allocation wanted, CUdeviceptr* start, size_t* pitch = nullptr,
                          size_t rows = 0) {
  CUresult result = pass_on_with_room(call, Kind::device, wanted.device, wanted.size);
  if (result != CUDA_SUCCESS || !start || !*start) return result;
  wanted.start = *start;
  wanted.source = Source::driver;
  if (pitch) wanted.size = *pitch * rows;
  books.add(wanted);
  return result;
}

Allocation plain(const Call& call, size_t size) {
  return {0, size, Kind::device, current_device(), &asker_of(call), current_context(), Source::pool};
}

CUresult allocate(Call& call, CUdeviceptr* start, size_t size) {
  Allocation wanted = plain(call, size);
  if (start && is_wanted_whole(*wanted.asker))
    if (auto result = take_from_pool(wanted, {}, start)) return *result;
  return take_from_driver(call, wanted, start);
}

CUresult allocate_rows(Call& call, CUdeviceptr* start, size_t* pitch, size_t width, size_t rows,
                       unsigned element) {
  size_t padded = round_up(std::min(width, kSizeBound), kAlignment), size = 0;
  bool is_usual = start && pitch && (element == 4 || element == 8 || element == 16) &&
                  !__builtin_mul_overflow(padded, rows, &size);
  Allocation wanted = plain(call, size);
  if (is_usual && is_wanted_whole(*wanted.asker))
    if (auto result = take_from_pool(wanted, {}, start)) {
      if (*result == CUDA_SUCCESS) *pitch = padded;
      return *result;
    }
  return take_from_driver(call, wanted, start, pitch, rows);
}

// Throws where the driver refuses the stream.
bool is_capturing(Stream stream) {
  CUstreamCaptureStatus status{};
  check_call(cu().StreamIsCapturing(as_stream(stream), &status), "cuStreamIsCapturing");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// With no pool, it is the device's current one.
CUresult allocate_in_order(Call& call, CUdeviceptr* start, size_t size, std::optional<CUmemoryPool> pool,
                           Stream stream) {
  if (is_capturing(stream)) return call.pass_on();  // it makes a node of the graph
  int device = device_of(stream);
  Allocation wanted{0, size, Kind::device, device, &asker_of(call), nullptr, Source::pool_in_stream_order};
  CUmemoryPool its_default = nullptr;
  if (!pool) cu().DeviceGetMemPool(&pool.emplace(), device);
  // The pool would start the primary context, beside a program's own.
  bool is_welcome = is_wanted_whole(*wanted.asker) ||
                    (has_stream_ordered &&
                     (process.existing_pool(Kind::device, device) || process.driver().has_context(device)));
  if (start && is_welcome && cu().DeviceGetDefaultMemPool(&its_default, device) == CUDA_SUCCESS &&
      *pool == its_default)
    if (auto result = take_from_pool(wanted, {stream, Life::passing}, start)) return *result;
  return take_from_driver(call, wanted, start);
}

CUresult allocate_async(Call& call, CUdeviceptr* start, size_t size, CUstream stream) {
  return allocate_in_order(call, start, size, std::nullopt, call.stream(stream));
}

CUresult allocate_from_pool(Call& call, CUdeviceptr* start, size_t size, CUmemoryPool pool, CUstream stream) {
  return allocate_in_order(call, start, size, pool, call.stream(stream));
}

template <class FreePooled>
CUresult free_by(Call& call, Address start, FreePooled free_pooled) {
  std::optional<Allocation> found = books.take(start);
  // A second free of the first block of a slab would free them all.
  if (!found)
    return process.has_driver() && is_slab_of(process.driver(), start) ? CUDA_ERROR_INVALID_VALUE
                                                                       : call.pass_on();
  CUresult result = CUDA_ERROR_UNKNOWN;
  try {
    result = found->source == Source::driver ? call.pass_on() : free_pooled(*found);
  } catch (const std::exception&) {
    // The driver has failed, and says how if it is still there.
    if (unsigned flags = 0; CUresult failure = cu().CtxGetFlags(&flags)) result = failure;
  }
  if (result != CUDA_SUCCESS) books.add(*found);
  return result;
}

CUresult free(Call& call, CUdeviceptr start) {
  return free_by(call, start, [](const Allocation& allocation) {
    // The driver does not wait for such memory either.
    if (allocation.source == Source::pool_in_stream_order)
      return give_to_pool(allocation, kOwnStream), CUDA_SUCCESS;
    auto [result, is_for_all_work] = wait_as_a_free_would(allocation.context, allocation.device);
    if (result == CUDA_SUCCESS) give_to_pool(allocation, {0, is_for_all_work ? Life::finished : Life::none});
    return result;
  });
}

CUresult free_async(Call& call, CUdeviceptr start, CUstream handle) {
  return free_by(call, start, [stream = call.stream(handle)](const Allocation& allocation) {
    CUstreamCaptureStatus status{};
    if (CUresult result = cu().StreamIsCapturing(as_stream(stream), &status)) return result;
    // A graph may free only what a graph has allocated.
    if (status != CU_STREAM_CAPTURE_STATUS_NONE) return CUDA_ERROR_INVALID_VALUE;
    return give_to_pool(allocation, {stream, Life::passing}), CUDA_SUCCESS;
  });
}

CUresult trim_pool(Call& call, CUmemoryPool driver_pool, size_t kept) {
  CUresult result = call.pass_on();
  std::optional<int> device = result ? std::nullopt : device_with_default(driver_pool);
  Pool* pool = device && may_use_pools() ? process.existing_pool(Kind::device, *device) : nullptr;
  if (!pool) return result;
  Gauge own = books.pooled(*device).in_stream_order;
  size_t held = own.now + pool->unused();
  if (own.peak > 0 && held > kept) pool->trim(Pool::Trim::to_floor_no_wait, held - kept);
  return result;
}

// Neither call covers mapped pages.
void open_to(int device, int reader) {
  if (device != reader && may_use_pools()) process.pool(Kind::device, device).open_to(reader);
}

CUresult set_pool_access(Call& call, CUmemoryPool pool, const CUmemAccessDesc* list, size_t count) {
  CUresult result = call.pass_on();
  if (std::optional<int> device = result ? std::nullopt : device_with_default(pool))
    for (const CUmemAccessDesc& access : std::span(list, count))
      if (access.location.type == CU_MEM_LOCATION_TYPE_DEVICE && access.flags)
        open_to(*device, access.location.id);
  return result;
}

CUresult enable_peer_access(Call& call, CUcontext peer, unsigned) {
  CUresult result = pass_on_with_room(call, Kind::device, current_device(), 0);
  if (result == CUDA_SUCCESS) open_to(device_of(peer), current_device());
  return result;
}

}  // namespace

void pool_stream_ordered() { has_stream_ordered = true; }
void pool_everything() { has_everything = true; }
void pool_library(const std::string& name) { Asker::named(name).is_chosen = true; }
bool pools_everything() { return has_everything.load(std::memory_order_relaxed); }

void give_to_pool(const Allocation& allocation, StreamRef stream) {
  Pool& pool = process.pool(Kind::device, allocation.device);
  if (allocation.source == Source::pool) pool.set_subdivided(allocation.start, false);
  if (allocation.source == Source::pool_in_stream_order && allocation.size > kLargestSmall)
    pool.vouch_for_free(allocation.start, stream);
  pool.free(allocation.start, stream);
}

int device_of(Stream stream) {
  if (process.driver().device_count() == 1) return 0;
  CUcontext context = nullptr;
  // It has none to give for a green context's stream.
  if (stream > kPerThreadStream) cu().StreamGetCtx(as_stream(stream), &context);
  return device_of(context == current_context() ? nullptr : context);
}

std::optional<int> device_with_default(CUmemoryPool pool) {
  for (int device = 0; device < process.driver().device_count(); ++device)
    if (CUmemoryPool own = nullptr; cu().DeviceGetDefaultMemPool(&own, device) == CUDA_SUCCESS && own == pool)
      return device;
  return std::nullopt;
}

Hooks allocation_hooks() {
  return {{"cuMemAlloc_v2", to<allocate>},
          {"cuMemAllocPitch_v2", to<allocate_rows>},
          {"cuMemFree_v2", to<free>},
          {"cuMemAllocAsync", to<allocate_async>},
          {"cuMemAllocFromPoolAsync", to<allocate_from_pool>},
          {"cuMemFreeAsync", to<free_async>},
          {"cuMemPoolTrimTo", to<trim_pool>},
          {"cuMemPoolSetAccess", to<set_pool_access>},
          {"cuCtxEnablePeerAccess", to<enable_peer_access>}};
}

}  // namespace vrampool::core::watch
