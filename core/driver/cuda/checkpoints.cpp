#include "driver/cuda/checkpoints.hpp"

#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "driver/doorway.hpp"
#include "driver/driver.hpp"

namespace vrampool::core {
namespace {

constexpr int kFirstWithCheckpoints = 12080;

// NVOS64_PARAMETERS, NV_ESC_RM_ALLOC and NV_ERR_NO_MEMORY, as NVIDIA's open kernel modules have them.
struct KernelAllocation {
  uint32_t client, parent, object, kind;
  uint64_t parameters, rights;
  uint32_t size, flags, status;
};
constexpr auto kAllocate = static_cast<uint32_t>(_IOWR('F', 0x2b, KernelAllocation));
constexpr uint32_t kNoMemory = 0x51;

// Each takes a process id and one pointer. Most point to 64 bytes, and only the lock's hold anything.
template <class Argument = CUcheckpointLockArgs>
CUresult call(const char* name, Argument&& argument = {}) {
  void* function = nullptr;
  if (CudaLibrary::instance().GetProcAddress(name, &function, kFirstWithCheckpoints, 0, nullptr) || !function)
    refuse("the driver has no checkpoints, which came with CUDA 12.8");
  return reinterpret_cast<CUresult (*)(int, void*)>(function)(getpid(), &argument);
}

template <class Argument = CUcheckpointLockArgs>
void call_or_throw(const char* name, Argument&& argument = {}) {
  check_call(call(name, argument), name);
}

}  // namespace

void Checkpoints::take() {
  Doorway::Bypass bypass;
  if (const char* reason = obstacle_) refuse(reason);
  int thread = 0;
  call_or_throw("cuCheckpointProcessGetRestoreThreadId", thread);
  restoring_thread_ = thread;
  CUcheckpointLockArgs lock{};
  lock.timeoutMs = 5000;
  call_or_throw("cuCheckpointProcessLock", lock);
  CUresult result = call("cuCheckpointProcessCheckpoint");
  if (result == CUDA_SUCCESS) return;
  call("cuCheckpointProcessUnlock");
  if (result == CUDA_ERROR_NOT_SUPPORTED)
    refuse("the driver can't checkpoint it, as is so for one with managed memory");
  fail_call(result, "cuCheckpointProcessCheckpoint");
}

void Checkpoints::restore(bool (*wait_for_room)()) {
  Doorway::Bypass bypass;
  wait_for_room_ = wait_for_room;
  CUresult result = call("cuCheckpointProcessRestore");
  wait_for_room_ = nullptr;
  check_call(result, "cuCheckpointProcessRestore");
  call_or_throw("cuCheckpointProcessUnlock");
}

bool Checkpoints::is_restoring_thread() { return syscall(SYS_gettid) == restoring_thread_; }

int Checkpoints::control(int file, unsigned long request, void* argument) {
  if (static_cast<uint32_t>(request) != kAllocate) return ioctl(file, request, argument);
  auto& allocation = *static_cast<KernelAllocation*>(argument);
  ++allocations_seen_;
  for (KernelAllocation asked = allocation;; allocation = asked) {
    int result = ioctl(file, request, argument);
    auto* wait_for_room = wait_for_room_.load();
    if (result != 0 || allocation.status != kNoMemory || !wait_for_room || !wait_for_room()) return result;
  }
}

}  // namespace vrampool::core
