// Stream-ordered allocations. A memory pool reuses nothing, but holds what was freed until it is trimmed.
#include "machine.hpp"

namespace stand_in {
namespace {

void trim(CUmemoryPool handle, size_t keep) {
  MemoryPool& pool = machine->pools[handle];
  if (pool.reserved <= keep) return;
  for (const auto& [start, allocation] : std::map(machine->allocations)) {
    if (allocation.pool != handle || !allocation.freed_at || pool.reserved <= keep) continue;
    if (!machine->queues.has_finished(allocation.freed_at)) continue;
    pool.reserved -= allocation.footprint();
    machine->queues.destroy_event(allocation.freed_at);
    release(start);
  }
}

Address allocate_in_order(size_t size, CUmemoryPool handle, Stream& stream) {
  MemoryPool& pool = machine->pools[handle];
  Graph* graph = graph_being_captured(stream);
  if (size == 0) return 0;
  if (graph) {
    Address start = allocate({Allocation::Type::of_graph, size, pool.device});
    graph->kept.emplace_back(nullptr, [=](void*) { release(start); });
    return start;
  }
  Allocation allocation{Allocation::Type::stream_ordered, size, pool.device, nullptr, handle};
  if (size > machine->memory.memory(pool.device).free) trim(handle, 0);
  Address start = allocate(allocation);
  pool.peak_used = std::max(pool.peak_used, pool.used += size);
  pool.peak_reserved = std::max(pool.peak_reserved, pool.reserved += allocation.footprint());
  return start;
}

uint64_t& figure(MemoryPool& pool, CUmemPool_attribute attribute) {
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return pool.threshold;
  if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) return pool.reserved;
  if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) return pool.peak_reserved;
  if (attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT) return pool.used;
  require(attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH);
  return pool.peak_used;
}

MemoryPool& pool_of(CUmemoryPool handle) {
  require(handle);
  return machine->pools[handle];
}

}  // namespace

void free_in_order(Address start, Stream& stream) {
  auto found = machine->allocations.find(start);
  require(found != machine->allocations.end() && !found->second.freed_at);
  Allocation& allocation = found->second;
  if (allocation.type == Allocation::Type::of_graph) return;
  require(!stream.capture);
  if (allocation.type == Allocation::Type::plain) return finish(stream), release(start);
  require(allocation.type == Allocation::Type::stream_ordered);
  allocation.freed_at = record(stream);
  machine->pools[allocation.pool].used -= allocation.size;
}

void trim_pools_to_thresholds() {
  for (auto& [handle, pool] : machine->pools) trim(handle, pool.threshold);
}

}  // namespace stand_in

using namespace stand_in;

CUresult cuMemAllocAsync(CUdeviceptr* start, size_t size, CUstream handle) {
  return call([&] {
    require(start);
    Stream& stream = stream_of(handle);
    *start = allocate_in_order(size, device_at(stream.context->device).current_pool, stream);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* start, size_t size, CUmemoryPool pool, CUstream handle) {
  return call([&] {
    require(start && pool);
    *start = allocate_in_order(size, pool, stream_of(handle));
  });
}

CUresult cuMemFreeAsync(CUdeviceptr start, CUstream handle) {
  return call([&] {
    Stream& stream = stream_of(handle);
    if (start) free_in_order(start, stream);
  });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  return call([&] { output(pool) = device_at(device).default_pool; });
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  return call([&] { output(pool) = device_at(device).current_pool; });
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
  return call([&] {
    require(pool_of(pool).device == device);
    device_at(device).current_pool = pool;
  });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return call([&] {
    require(pool && properties && properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    *pool = machine->pools.add({device_at(properties->location.id).primary->device});
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  return call([&] {
    Device& device = device_at(pool_of(pool).device);
    require(pool != device.default_pool);
    trim(pool, 0);
    require(pool_of(pool).reserved == 0, CUDA_ERROR_NOT_SUPPORTED);
    if (device.current_pool == pool) device.current_pool = device.default_pool;
    machine->pools.remove(pool);
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
  return call([&] {
    require(pool);
    trim(pool, keep);
  });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return call([&] { output(static_cast<uint64_t*>(value)) = figure(pool_of(pool), attribute); });
}

// A peak can only be reset.
CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return call([&] {
    MemoryPool& pool = pool_of(handle);
    uint64_t &changed = figure(pool, attribute), wanted = output(static_cast<uint64_t*>(value));
    require(&changed == &pool.threshold ||
            (wanted == 0 && &changed != &pool.used && &changed != &pool.reserved));
    changed = wanted;
  });
}
