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

// Each takes a process id and one pointer.
CUresult call_with(const CudaLibrary& cu, const char* name, void* argument) {
  void* function = nullptr;
  if (cu.GetProcAddress(name, &function, kFirstWithCheckpoints, 0, nullptr) || !function)
    refuse("the driver has no checkpoints, which came with CUDA 12.8");
  return reinterpret_cast<CUresult (*)(int, void*)>(function)(getpid(), argument);
}

}  // namespace

CUresult Checkpoints::call(const char* name) const {
  // The arguments of each are 64 bytes, and only those of the lock begin with anything.
  constexpr unsigned kLockTimeoutMs = 5000;
  CUcheckpointLockArgs arguments{};
  if (name == std::string_view("cuCheckpointProcessLock")) arguments.timeoutMs = kLockTimeoutMs;
  return call_with(cu_, name, &arguments);
}

void Checkpoints::take() {
  Doorway::Bypass bypass;
  if (const char* reason = obstacle_) refuse(reason);
  int thread = 0;
  check_call(call_with(cu_, "cuCheckpointProcessGetRestoreThreadId", &thread),
             "cuCheckpointProcessGetRestoreThreadId");
  restoring_thread_ = thread;
  check_call(call("cuCheckpointProcessLock"), "cuCheckpointProcessLock");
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
  check_call(call("cuCheckpointProcessUnlock"), "cuCheckpointProcessUnlock");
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
