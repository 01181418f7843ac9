// Plain, pitched and host allocations, which belong to a context.
#include <unistd.h>

#include "machine.hpp"

namespace stand_in {
namespace {

using Type = Allocation::Type;

Address allocate_in_context(Type type, size_t size) {
  Context& context = current_context();
  forbid_by_capture_mode();
  return allocate({type, size, context.device, &context});
}

// It waits for the work of the allocation's context, but leaves its captures alone.
void free_in_context(Address start, Type type, CUresult if_unknown = CUDA_ERROR_INVALID_VALUE) {
  auto found = machine->allocations.find(start);
  require(found != machine->allocations.end() && found->second.type == type, if_unknown);
  forbid_by_capture_mode();
  finish(*found->second.context);
  release(start);
}

}  // namespace

Address allocate(Allocation allocation) {
  require(allocation.size <= machine->memory.memory(allocation.device).total, CUDA_ERROR_OUT_OF_MEMORY);
  core::Kind kind = allocation.is_on_host() ? core::Kind::pinned : core::Kind::device;
  Address start = machine->memory.allocate_slab(kind, allocation.device, allocation.footprint(), false);
  allocation.id = ++machine->serial;
  machine->allocations.emplace(start, allocation);
  return start;
}

void release(Address start) {
  Allocation allocation = machine->allocations.extract(start).mapped();
  machine->queues.forbid(start, allocation.size);
  if (allocation.exported >= 0) close(allocation.exported);
  if (allocation.type == Type::registered) return;
  if (allocation.type != Type::opened) return machine->memory.free_slab(start, allocation.footprint());
  machine->memory.unmap(start, allocation.footprint());
  machine->memory.free_addresses(start, allocation.footprint());
}

}  // namespace stand_in

using namespace stand_in;

CUresult cuMemAlloc_v2(CUdeviceptr* start, size_t size) {
  return call([&] {
    current_context();
    require(start && size > 0);
    *start = allocate_in_context(Type::plain, size);
  });
}

CUresult cuMemAllocPitch_v2(CUdeviceptr* start, size_t* pitch, size_t width, size_t height,
                            unsigned element) {
  return call([&] {
    current_context();
    require(start && pitch && width > 0 && height > 0 && (element == 4 || element == 8 || element == 16));
    require(width <= INT32_MAX && height <= INT32_MAX, CUDA_ERROR_OUT_OF_MEMORY);
    *start = allocate_in_context(Type::plain, core::round_up(width, 512) * height);
    *pitch = core::round_up(width, 512);
  });
}

CUresult cuMemFree_v2(CUdeviceptr start) {
  return call([&] {
    auto found = machine->allocations.find(start);
    if (found != machine->allocations.end() && found->second.type == Type::stream_ordered) {
      forbid_by_capture_mode();
      free_in_order(start, current_context().legacy);
    } else if (start) {
      free_in_context(start, Type::plain);
    }
  });
}

CUresult cuMemHostAlloc(void** start, size_t size, unsigned) {
  return call([&] {
    require(start);
    *start = size ? reinterpret_cast<void*>(allocate_in_context(Type::host, size)) : nullptr;
  });
}
CUresult cuMemAllocHost_v2(void** start, size_t size) { return cuMemHostAlloc(start, size, 0); }

CUresult cuMemFreeHost(void* start) {
  return call([&] {
    if (start) free_in_context(reinterpret_cast<Address>(start), Type::host);
  });
}

CUresult cuMemHostRegister_v2(void* pointer, size_t size, unsigned) {
  return call([&] {
    Context& context = current_context();
    auto start = reinterpret_cast<Address>(pointer);
    require(start && size);
    require(!covering(machine->allocations, start) && !covering(machine->allocations, start + size - 1),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    machine->allocations[start] = {Type::registered, size, context.device, &context, {}, ++machine->serial};
  });
}

CUresult cuMemHostUnregister(void* start) {
  return call([&] {
    free_in_context(reinterpret_cast<Address>(start), Type::registered,
                    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  });
}

// The pool asks for these as it starts, but the devices have no managed memory.
CUresult cuMemAllocManaged(CUdeviceptr*, size_t, unsigned) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuMemAdvise_v2(CUdeviceptr, size_t, CUmem_advise, CUmemLocation) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuMemPrefetchAsync_v2(CUdeviceptr, size_t, CUmemLocation, unsigned, CUstream) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
