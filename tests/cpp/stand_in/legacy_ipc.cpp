// Legacy IPC, which is for plain allocations only.
#include <fcntl.h>
#include <unistd.h>

#include <cstring>

#include "machine.hpp"

namespace stand_in {
namespace {

constexpr uint64_t kMark = 0x6e69'2d64'6e61'7473;

struct SharedAllocation {
  uint64_t mark;
  pid_t process;
  int descriptor;
  off_t offset;
  size_t size;
};

Address map_shared(const SharedAllocation& shared, size_t footprint, int device) {
  std::string path = "/proc/" + std::to_string(shared.process) + "/fd/" + std::to_string(shared.descriptor);
  int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(file >= 0, CUDA_ERROR_INVALID_HANDLE);
  lseek(file, shared.offset, SEEK_SET);
  core::PageHandle page = machine->memory.import_page(file, footprint);
  close(file);
  Address start = machine->memory.reserve_addresses(footprint, kGranule);
  machine->memory.map(start, footprint, page);
  machine->memory.open(start, footprint, {&device, 1});
  machine->memory.release_page(page);
  return start;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return call([&] {
    current_context();
    auto* found = covering(machine->allocations, address);
    require(handle && found && found->second.type == Allocation::Type::plain);
    auto& [start, allocation] = *found;
    if (allocation.exported < 0) allocation.exported = machine->memory.export_page(start);
    SharedAllocation shared{kMark, getpid(), allocation.exported, lseek(allocation.exported, 0, SEEK_CUR),
                            allocation.size};
    *handle = {};
    std::memcpy(handle->reserved, &shared, sizeof shared);
  });
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* start, CUipcMemHandle handle, unsigned flags) {
  return call([&] {
    Context& context = current_context();
    SharedAllocation shared;
    std::memcpy(&shared, handle.reserved, sizeof shared);
    require(start && flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && shared.mark == kMark);
    require(shared.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    uint64_t id = static_cast<uint64_t>(shared.process) << 40 | shared.offset / kGranule;
    auto found = std::ranges::find(machine->allocations, id, [](auto& each) { return each.second.id; });
    if (found == machine->allocations.end()) {
      Allocation opened{Allocation::Type::opened, shared.size, context.device, &context, nullptr, id};
      found =
          machine->allocations.emplace(map_shared(shared, opened.footprint(), context.device), opened).first;
    }
    ++found->second.times_opened;
    *start = found->first;
  });
}
CUresult cuIpcOpenMemHandle(CUdeviceptr* start, CUipcMemHandle handle, unsigned flags) {
  return cuIpcOpenMemHandle_v2(start, handle, flags);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr start) {
  return call([&] {
    Context& context = current_context();
    auto found = machine->allocations.find(start);
    require(found != machine->allocations.end() && found->second.times_opened > 0);
    if (--found->second.times_opened > 0) return;
    finish(context);
    release(start);
  });
}

// One process's work can't wait for another's.
CUresult cuIpcGetEventHandle(CUipcEventHandle*, CUevent) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuIpcOpenEventHandle(CUevent*, CUipcEventHandle) { return CUDA_ERROR_NOT_SUPPORTED; }
