// What the watch does so that a process can come back from deep sleep.
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "driver/cuda/checkpoints.hpp"
#include "intercept/askers.hpp"
#include "intercept/hook.hpp"
#include "intercept/patching/detours.hpp"
#include "intercept/watch.hpp"
#include "intercept/work/work.hpp"

namespace vrampool::core::watch {
namespace {

using namespace std::chrono_literals;

// The driver names its own.
bool is_thread_of_driver() {
  char name[16] = {};
  return syscall(SYS_gettid) != getpid() && prctl(PR_GET_NAME, name) == 0 &&
         std::string_view(name).starts_with("cuda");
}

// Every argument of every function of the driver, in the registers and on the stack.
#define VRAMPOOL_ANY(word, real)                                                                          \
  word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m, \
      word n, word o, word p, real x, real y

// Each stands between one function's callers, its hook among them, and the driver.
class Guards {
 public:
  // Gives a slot that leads through the doorway to this one.
  static void* const* before(void* const* slot) {
    static const auto stubs = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array{reinterpret_cast<void*>(stub<kIndex>)...};
    }(std::make_index_sequence<kMost>());
    if (count_ == kMost) refuse("the driver has more functions than vrampool has guards for");
    slots_[count_].store(slot, std::memory_order_release);
    return &stubs[count_++];
  }

 private:
  static constexpr size_t kMost = 1024;

  template <size_t kIndex>
  static CUresult stub(VRAMPOOL_ANY(Word, double)) {
    return pass(VRAMPOOL_ANY(, ), slots_[kIndex].load(std::memory_order_acquire));
  }

  [[gnu::noinline]] static CUresult pass(VRAMPOOL_ANY(Word, double), void* const* slot) {
    auto call = [&] {
      using Function = CUresult (*)(VRAMPOOL_ANY(Word, double));
      return reinterpret_cast<Function>(__atomic_load_n(slot, __ATOMIC_RELAXED))(VRAMPOOL_ANY(, ));
    };
    if (Doorway::is_closed() && Checkpoints::is_restoring_thread()) return call();
    std::optional<Doorway::Passage> passage;
    try {
      passage.emplace();
    } catch (const std::exception& error) {
      return Wait::is_exiting() ? CUDA_ERROR_DEINITIALIZED : refuse_work(error);
    }
    return call();
  }

  static inline size_t count_ = 0;
  static inline std::atomic<void* const*> slots_[kMost] = {};
};

// NVML's calls have no slots, nor have those that NVIDIA's libraries make by private tables. They show
// themselves by waiting for a lock that the checkpoint holds.
template <class Lock, int (*try_lock)(Lock*), int (*lock_until)(Lock*, const timespec*)>
int lock_or_restore(Lock* lock) {
  int result = try_lock(lock);
  while (result == EBUSY || result == ETIMEDOUT) {
    try {
      if (result == ETIMEDOUT && process.sleeper.checkpoint.is_taken() && !is_thread_of_driver())
        Doorway::Passage();
    } catch (const std::exception&) {
      // Such a call has no way to fail, and the process must be able to end.
      if (Wait::is_exiting()) return EBUSY;
    }
    auto until = (std::chrono::system_clock::now() + 20ms).time_since_epoch();
    timespec deadline{static_cast<time_t>(until / 1s), static_cast<long>(until % 1s / 1ns)};
    result = lock_until(lock, &deadline);
  }
  return result;
}

void guard_locks(const LoadedObject& library) {
  library.replace_import("pthread_mutex_lock",
                         lock_or_restore<pthread_mutex_t, pthread_mutex_trylock, pthread_mutex_timedlock>);
  library.replace_import(
      "pthread_rwlock_rdlock",
      lock_or_restore<pthread_rwlock_t, pthread_rwlock_tryrdlock, pthread_rwlock_timedrdlock>);
  library.replace_import(
      "pthread_rwlock_wrlock",
      lock_or_restore<pthread_rwlock_t, pthread_rwlock_trywrlock, pthread_rwlock_timedwrlock>);
}

void guard_calls(const LoadedObject& driver) {
  std::vector<Detour> detours;
  for (const Function& entry : driver.exported_functions())
    if (!entry.name.starts_with("cudbg") && !entry.name.starts_with("cuCheckpoint") &&
        is_open_to_detour(driver, entry))
      detours.push_back({entry, [](void* const* slot) { return *Guards::before(slot); }});
  make_detours(driver, detours);
  for (std::atomic<void* const*>* slot : slots_behind_hooks) *slot = Guards::before(*slot);
  std::this_thread::sleep_for(50ms);  // for the calls that had gone by already
}

void require_sight_of_allocations(const LoadedObject& library) {
  library.replace_import("ioctl", Checkpoints::control);
  Driver& driver = process.driver();
  int device = process.residency.first_pool()->setting().device;
  fits([&] { driver.release_page(driver.create_page(device, kPageSize)); });
  if (Checkpoints::allocations_seen() == 0)
    refuse("this driver could not be made to wait for room, and would lose the context on a full card");
}

// The watch may have come after the communicator, but PyTorch has a thread for each.
bool is_a_rank() {
  bool holds_buffers = false;
  process.for_each_device_pool([&](Pool& pool) {
    for (const Outside& other : outside(Kind::device, pool.setting().device))
      holds_buffers |= other.bytes > 0 && Asker::named(other.name).waits_for_ranks;
  });
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task"))
    if (std::string name; std::ifstream(thread.path() / "comm") >> name && name.starts_with("pt_nccl"))
      return true;
  return holds_buffers;
}

CUresult share(Call& call, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word,
               Word) {
  Checkpoints::rule_out(Checkpoints::kShares);
  return call.pass_on();
}

}  // namespace

void prepare_for_checkpoint() {
  if (is_a_rank()) refuse("the driver can't restore a process that has an NCCL communicator");
  static const auto& obstacle = *new std::string([]() -> std::string {
    try {
      LoadedObject driver = LoadedObject::holding(reinterpret_cast<Address>(cu().CtxGetCurrent)).value();
      require_sight_of_allocations(driver);
      guard_locks(driver);
      if (std::optional<LoadedObject> nvml =
              LoadedObject::open("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE))
        guard_locks(*nvml);
      guard_calls(driver);
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  }());
  if (!obstacle.empty()) refuse(obstacle);
}

Hooks sharing_hooks() {
  Hooks hooks;
  for (const char* name :
       {"cuIpcGetEventHandle_*", "cuIpcOpenEventHandle_*", "cuMemExportToShareableHandle_*",
        "cuMemImportFromShareableHandle_*", "cuMemPoolExportToShareableHandle_*",
        "cuMemPoolImportFromShareableHandle_*", "cuImportExternalMemory_*", "cuImportExternalSemaphore_*",
        "cuGraphicsMapResources_*", "cuMulticastAddDevice_*"})
    hooks.push_back({name, to<share, 24>});
  return hooks;
}

}  // namespace vrampool::core::watch
