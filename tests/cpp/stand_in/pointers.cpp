// What the driver says of an address. Of mapped pages it knows the mapping and the reservation, not the
// block.
#include "machine.hpp"

namespace stand_in {
namespace {

struct Facts {
  Address base = 0, range_start = 0;
  size_t size = 0, range_size = 0;
  Allocation allocation{};
  unsigned memory_type = 0;
};

// All zero for an address that is not the driver's.
Facts facts_of(Address address) {
  if (auto* found = covering(machine->allocations, address)) {
    auto [start, allocation] = *found;
    unsigned type = allocation.is_on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    return allocation.freed_at ? Facts{}
                               : Facts{start, start, allocation.size, allocation.size, allocation, type};
  }
  auto* found = covering(machine->mappings, address);
  if (!found) return {};
  auto [start, mapping] = *found;
  auto [reserved, reserved_size] = *std::prev(machine->reservations.upper_bound(address));
  int device = machine->pages.at(mapping.page).properties.location.id;
  Allocation as_allocation{Allocation::Type::opened, mapping.size, device, nullptr, nullptr, mapping.id};
  return {start, reserved, mapping.size, reserved_size, as_allocation, CU_MEMORYTYPE_DEVICE};
}

void answer(void* data, CUpointer_attribute attribute, Address address, const Facts& facts) {
  auto give = [&]<class T>(T value) { output(static_cast<T*>(data)) = value; };
  const Allocation& allocation = facts.allocation;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return give(handle_of(allocation.context));
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(facts.memory_type);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return give(facts.base ? address : 0);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return give(allocation.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return give(0);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give(facts.base ? allocation.device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return give(int{facts.base && allocation.type == Allocation::Type::plain});
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return give(facts.range_start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return give(facts.range_size);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return give(allocation.pool);
    default:
      throw CUDA_ERROR_INVALID_VALUE;
  }
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

CUresult cuMemGetAddressRange_v2(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return call([&] {
    current_context();
    Facts facts = facts_of(address);
    require(facts.base, CUDA_ERROR_NOT_FOUND);
    if (base) *base = facts.base;
    if (size) *size = facts.size;
  });
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  return call([&] {
    Facts facts = facts_of(address);
    require(facts.base);
    answer(data, attribute, address, facts);
  });
}

CUresult cuPointerSetAttribute(const void*, CUpointer_attribute, CUdeviceptr address) {
  return call([&] {
    require(facts_of(address).base);
    require(!covering(machine->mappings, address), CUDA_ERROR_NOT_SUPPORTED);
  });
}

CUresult cuMemGetHandleForAddressRange(void*, CUdeviceptr, size_t, CUmemRangeHandleType, unsigned long long) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** data,
                                CUdeviceptr address) {
  return call([&] {
    require(count && attributes && data);
    for (unsigned index = 0; index < count; ++index)
      answer(data[index], attributes[index], address, facts_of(address));
  });
}
