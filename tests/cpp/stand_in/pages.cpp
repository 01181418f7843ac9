// Addresses, pages and mappings, which belong to no context.
#include <fcntl.h>
#include <unistd.h>

#include "machine.hpp"

namespace stand_in {
namespace {

Page& page_of(CUmemGenericAllocationHandle handle) {
  require(handle);
  if (!machine->pages.contains(handle)) misuse("a call on a dead page");
  return machine->pages.at(handle);
}

CUmemGenericAllocationHandle add(const Page& page) {
  return machine->pages.emplace(++machine->serial, page).first->first;
}

void let_go(CUmemGenericAllocationHandle handle) {
  Page& page = page_of(handle);
  if (--page.references > 0) return;
  if (page.size) machine->memory.release_page(page.simulated);
  if (page.descriptor >= 0) close(page.descriptor);
  machine->pages.erase(handle);
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

CUresult cuMemGetAllocationGranularity(size_t* granule, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return call([&] { output(granule) = kGranule; });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long) {
  return call([&] {
    require(start);
    *start = machine->memory.reserve_addresses(size, std::max(alignment, kGranule));
    machine->reservations[*start] = size;
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  return call([&] {
    machine->memory.free_addresses(start, size);
    machine->reservations.erase(start);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long) {
  return call([&] {
    require(handle && properties);
    int device = core::SimulatedMemory::kUncharged;
    if (properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE)
      device = device_at(properties->location.id).primary->device;
    *handle = add({*properties, size, machine->memory.create_page(device, size, {.descriptor = true})});
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call([&] { let_go(handle); });
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties,
                                                CUmemGenericAllocationHandle handle) {
  return call([&] { output(properties) = page_of(handle).properties; });
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  return call([&] {
    Page& page = page_of(handle);
    require(offset == 0, CUDA_ERROR_NOT_SUPPORTED);
    if (!page.size) {  // its descriptor does not tell its size
      page.simulated = machine->memory.import_page(page.descriptor, size);
      page.size = size;
    }
    machine->memory.map(start, size, page.simulated);
    machine->mappings[start] = {size, handle, ++machine->serial};
    ++page.references;
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access, size_t count) {
  return call([&] {
    require(access && count);
    std::vector<int> devices;
    for (const CUmemAccessDesc& each : std::span(access, count)) devices.push_back(each.location.id);
    machine->memory.open(start, size, devices);
  });
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  return call([&] {
    machine->memory.unmap(start, size);
    machine->queues.forbid(start, size);
    auto first = machine->mappings.find(start), last = machine->mappings.lower_bound(start + size);
    for (auto mapping = first; mapping != last; ++mapping) let_go(mapping->second.page);
    machine->mappings.erase(first, last);
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  return call([&] {
    auto* mapping = covering(machine->mappings, reinterpret_cast<Address>(address));
    require(handle && mapping);
    ++page_of(*handle = mapping->second.page).references;
  });
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long) {
  return call([&] {
    require(descriptor && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    require(page_of(handle).properties.requestedHandleTypes & type);
    auto mapping = std::ranges::find(machine->mappings, handle, [](auto& each) { return each.second.page; });
    require(mapping != machine->mappings.end(), CUDA_ERROR_NOT_SUPPORTED);
    *static_cast<int*>(descriptor) = machine->memory.export_page(mapping->first);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  return call([&] {
    require(handle && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    int descriptor = fcntl(static_cast<int>(reinterpret_cast<intptr_t>(shared)), F_DUPFD_CLOEXEC, 0);
    require(descriptor >= 0);
    CUmemAllocationProp properties{};
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    *handle = add({properties, 0, 0, 1, descriptor});
  });
}
