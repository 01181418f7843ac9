// What the devices say of themselves.
#include <cstdio>

#include "machine.hpp"

using namespace stand_in;

Device& stand_in::device_at(CUdevice device) {
  require(static_cast<size_t>(device) < machine->devices.size(), CUDA_ERROR_INVALID_DEVICE);
  return machine->devices[device];
}

CUresult cuDeviceGetCount(int* count) {
  return call([&] { output(count) = static_cast<int>(machine->devices.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call([&] { output(device) = device_at(ordinal).primary->device; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return call(
      [&] { std::snprintf(&output(name), length, "Stand-in %d", device_at(device).primary->device); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return call([&] { output(uuid) = {{'s', static_cast<char>(device_at(device).primary->device)}}; });
}

CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice device) {
  return call([&] {
    device_at(device);
    output(bytes) = machine->memory.memory(device).total;
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return call([&] { output(can) = &device_at(device) != &device_at(peer); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  static constexpr std::pair<CUdevice_attribute, int> kNotZero[] = {
      {CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT, 512},
      {CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_PITCH, INT32_MAX},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1}};
  return call([&] {
    device_at(device);
    output(value) = 0;
    for (auto [known, answer] : kNotZero)
      if (known == attribute) *value = answer;
  });
}

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  return call([&] {
    core::DeviceMemory memory = machine->memory.memory(current_context().device);
    if (free) *free = memory.free;
    if (total) *total = memory.total;
  });
}
