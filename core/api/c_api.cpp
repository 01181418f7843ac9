// vrampool.h: checks the arguments, and turns exceptions into statuses.
#include <cstdio>
#include <cstring>

#include "process/process.hpp"

namespace {

using namespace vrampool::core;

// A fixed buffer, so that reporting a failure can't fail.
thread_local char last_error[2048];

[[gnu::cold]] vrampool_status fail(vrampool_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <class Call>
vrampool_status guarded(Call call) {
  try {
    call();
    return VRAMPOOL_OK;
  } catch (const Error& error) {
    return fail(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return fail(VRAMPOOL_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return fail(VRAMPOOL_DRIVER_ERROR, error.what());
  }
}

[[gnu::always_inline]] inline Pool& pool_of(int kind, int device) {
  if (kind < VRAMPOOL_DEVICE || kind > VRAMPOOL_MANAGED) [[unlikely]]
    refuse("kind " + std::to_string(kind) +
           " is none of VRAMPOOL_DEVICE, VRAMPOOL_PINNED and VRAMPOOL_MANAGED");
  if (device == VRAMPOOL_CURRENT_DEVICE) device = process.current_device();
  return process.pool(static_cast<Kind>(kind), device);
}

[[gnu::always_inline]] inline StreamRef stream_of(void* stream, unsigned flags) {
  if (flags & ~unsigned{VRAMPOOL_NO_STREAM | VRAMPOOL_STREAM_STAYS_ALIVE}) [[unlikely]]
    refuse("flags " + std::to_string(flags) + " has a bit that means nothing");
  if (flags & VRAMPOOL_NO_STREAM) return {};
  return {reinterpret_cast<Stream>(stream), flags ? StreamRef::Life::lasting : StreamRef::Life::passing};
}

template <class T>
[[gnu::always_inline]] inline T& required(T* pointer, const char* name) {
  if (!pointer) [[unlikely]]
    refuse(std::string(name) + " is NULL");
  return *pointer;
}

std::vector<RegionId> regions_named(const char* const* names) {
  std::vector<RegionId> found;
  for (; names && *names; ++names) found.push_back(regions::known(*names));
  return found;
}

}  // namespace

vrampool_status vrampool_allocate(void** pointer, size_t size, int kind, int device, void* stream,
                                  unsigned flags, int owner) {
  return guarded([&] {
    void*& result = required(pointer, "pointer");
    Request request{size, stream_of(stream, flags), process.owners.checked(owner)};
    result = reinterpret_cast<void*>(pool_of(kind, device).allocate(request));
  });
}

vrampool_status vrampool_free(void* pointer, void* stream, unsigned flags) {
  return guarded([&] {
    auto address = reinterpret_cast<Address>(pointer);
    if (!process.free(address, stream_of(stream, flags))) unknown_pointer(address);
  });
}

vrampool_status vrampool_record_stream(void* pointer, void* stream, unsigned flags) {
  return guarded([&] {
    auto address = reinterpret_cast<Address>(pointer);
    if (!process.record_stream(address, stream_of(stream, flags), Match::inside) && pointer)
      unknown_pointer(address);
  });
}

vrampool_status vrampool_device_pointer(void** device_pointer, void* pointer) {
  return guarded([&] {
    void*& result = required(device_pointer, "device_pointer");
    auto address = reinterpret_cast<Address>(pointer);
    if (pointer && !process.find(address, Match::inside)) unknown_pointer(address);
    result = pointer ? reinterpret_cast<void*>(process.locate(address).for_kernels) : nullptr;
  });
}

vrampool_status vrampool_owner(const char* name, int* owner) {
  return guarded([&] {
    int& result = required(owner, "owner");
    result = process.owners.named(&required(name, "name"));
  });
}

vrampool_status vrampool_reserve(int kind, int device, size_t size) {
  return guarded([&] { pool_of(kind, device).reserve(size); });
}

vrampool_status vrampool_set_limit(int kind, int device, size_t limit) {
  return guarded([&] { pool_of(kind, device).set_limit(limit); });
}

vrampool_status vrampool_stats(int kind, int device, vrampool_statistics* statistics) {
  return guarded([&] {
    size_t size = required(statistics, "statistics").size;
    if (size <= sizeof size) refuse("set statistics->size to sizeof(vrampool_statistics) first");
    Statistics now = pool_of(kind, device).statistics();
    vrampool_statistics whole{size,        now.reserved,      now.in_use,      now.reserved - now.in_use,
                              now.pending, now.peak_reserved, now.peak_in_use, now.driver_calls,
                              now.asleep,  now.overflow};
    std::memcpy(statistics, &whole, std::min(size, sizeof whole));
  });
}

vrampool_status vrampool_free_unused(int kind, int device) {
  return guarded([&] { pool_of(kind, device).trim(Pool::Trim::all); });
}

vrampool_status vrampool_region(const char* name) {
  return guarded([&] {
    regions::set_for_this_thread(name ? regions::enter(process.region_named(name)) : regions::Entry{});
  });
}

vrampool_status vrampool_sleep(const char* const* regions, const char* const* discard, double timeout) {
  return guarded([&] { process.sleep({regions_named(regions), regions_named(discard), Seconds(timeout)}); });
}

vrampool_status vrampool_wake(const char* const* regions, double timeout) {
  return guarded(
      [&] { process.sleeper.wake({.regions = regions_named(regions), .timeout = Seconds(timeout)}); });
}

const char* vrampool_last_error(void) { return last_error; }
