#include "intercept/room.hpp"

namespace vrampool::core::watch {
namespace {

// cuBLAS, cuSOLVER and cuDNN together load less than this.
constexpr size_t kHeadroom = 512 * kMiB;

size_t reserved_by(Pool& pool) {
  return pool.with_ledger([](const Ledger& ledger) { return ledger.reserved; });
}

bool give_back(Kind kind, int device, Pool::Trim how, size_t bytes) {
  bool has_given = false;
  process.for_each_pool([&](Pool& pool) {
    const PoolSetting& setting = pool.setting();
    if (setting.kind != kind || (device != kAnyDevice && setting.device != device)) return;
    size_t before = reserved_by(pool);
    pool.trim(how, bytes);
    has_given |= reserved_by(pool) < before;
  });
  return has_given;
}

// A program that probes for the largest size must get its error at once, and keep its cache.
bool is_hopeless(int device, size_t bytes) {
  Pool* pool = process.existing_pool(Kind::device, device);
  if (!pool) return true;
  size_t unused = pool->unused();
  return unused == 0 || bytes > unused + process.device_memory(device).obtainable();
}

// Only the pool's own memory: a library's cache may be what is calling, in the middle of its books.
bool give_back_until(const std::function<bool()>& try_again, Kind kind, int device, size_t bytes) {
  if (!process.has_driver() || (device != kAnyDevice && is_hopeless(device, bytes))) return false;
  for (Pool::Trim how : {Pool::Trim::to_floor_no_wait, Pool::Trim::to_floor})
    for (size_t step = std::clamp(bytes, kHeadroom, kSizeBound); give_back(kind, device, how, step);
         step = std::min(2 * step, kSizeBound))
      if (try_again()) return true;
  return false;
}

void ask_neighbours_until(const std::function<bool()>& try_again, int device, size_t bytes) {
  if (!environment::neighbours_folder() || (device == kAnyDevice && !current_context())) return;
  if (device == kAnyDevice) device = current_device();
  std::unique_ptr<Appeal> appeal = Process::appeal_to_neighbours(device);
  // Its own unused memory may make up the rest.
  Pool* pool = process.existing_pool(Kind::device, device);
  size_t unused = pool ? pool->unused() : 0;
  size_t wanted = bytes ? round_up(std::min(bytes, kSizeBound), kPageSize) : 2 * kHeadroom;
  if (wanted > unused && unused > 0 && appeal->make_room(wanted - unused, Favour::sleep) &&
      give_back_until(try_again, Kind::device, device, bytes))
    return;
  for (;;) {
    if (!appeal->make_room(wanted, Favour::sleep) && !appeal->wait_for_room(wanted)) return;
    // It may have slept for an earlier waiter, and what it has must come back before it takes more.
    if (process.residency.is_asleep() && pool && bytes > 0) Work();
    if (try_again()) return;
  }
}

[[gnu::cold]] CUresult repeat(Call& call, Kind kind, int device, size_t bytes) {
  CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
  auto try_again = [&] { return (result = call.pass_on()) != CUDA_ERROR_OUT_OF_MEMORY; };
  if (may_use_pools() && !give_back_until(try_again, kind, device, bytes) && kind == Kind::device)
    ask_neighbours_until(try_again, device, bytes);
  return result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ? CUDA_ERROR_OUT_OF_MEMORY
                                                         : result;  // by the first try
}

CUresult retain_primary(Call& call, CUcontext*, CUdevice device) {
  return pass_on_with_room(call, Kind::device, device, 0);
}

// No function of the driver that is listed below takes more arguments.
CUresult repeated(Call& call, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) {
  return pass_on_with_room(call, Kind::device, kAnyDevice, 0);
}

void keep_headroom() {
  // Libraries load hundreds of modules, and asking the driver is slow.
  static std::atomic<uint64_t> roomy_at[Process::kMostDevices];
  if (!process.has_driver() || !current_context() || !may_use_pools()) return;
  int device = current_device();
  Pool* pool = process.existing_pool(Kind::device, device);
  if (!pool) return;
  auto [unused, growths] =
      pool->with_ledger([](const Ledger& ledger) { return std::pair(ledger.unused(), ledger.growths); });
  if (unused < kPageSize || roomy_at[device] == growths) return;
  size_t free = process.device_memory(device).obtainable();
  if (free < kHeadroom)
    pool->trim(Pool::Trim::to_floor_no_wait, kHeadroom - free);
  else
    roomy_at[device] = growths;
}

// A library that loads code is starting up. Much of what it takes next, it takes by the driver's private
// ways.
CUresult loading(Call& call, Word, Word, Word, Word, Word, Word, Word, Word) {
  keep_headroom();
  return pass_on_with_room(call, Kind::device, kAnyDevice, 0);
}

}  // namespace

CUresult pass_on_with_room(Call& call, Kind kind, int device, size_t bytes) {
  CUresult result = call.pass_on();
  if (result != CUDA_ERROR_OUT_OF_MEMORY) [[likely]]
    return result;
  return kind == Kind::pinned ? repeat(call, kind, kAnyDevice, bytes)
                              : repeat(call, Kind::device, device, bytes);
}

// Each has done nothing when it fails. Code is loaded lazily, so even a query about a kernel may run out.
Hooks room_hooks() {
  Hooks hooks{{"cuDevicePrimaryCtxRetain", to<retain_primary>}};
  for (const char* name : {"cuModuleLoad*", "cuLibraryLoad*", "cuLibraryGetModule_*"})
    hooks.push_back({name, to<loading, 32>});
  for (const char* name : {"cuModuleGetFunction_*", "cuModuleGetGlobal_*",    "cuLibraryGet*",
                           "cuKernelGetFunction_*", "cuKernelGetAttribute_*", "cuKernelSetAttribute_*",
                           "cuFuncLoad_*",          "cuFuncGetAttribute_*",   "cuFuncSetAttribute_*",
                           "cuOccupancy*",          "cuGraphAddKernelNode_*", "cuCtxCreate_*",
                           "cuCtxSetLimit_*",       "cuGreenCtxCreate_*",     "cuEventCreate_*",
                           "cuArrayCreate_*",       "cuArray3DCreate_*",      "cuMipmappedArrayCreate_*",
                           "cuMemSetAccess_*",      "cuMemHostRegister_*"})
    hooks.push_back({name, to<repeated, 96>});
  return hooks;
}

}  // namespace vrampool::core::watch
