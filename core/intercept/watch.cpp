#include "intercept/watch.hpp"

#include "intercept/hook.hpp"
#include "intercept/symbols.hpp"

namespace vrampool::core::watch {
namespace {

// Whose signatures the hooks were written for.
constexpr int kNewestKnown = 13000;

std::mutex starting;
std::atomic<bool> has_started = false, has_everything = false;

CUresult look_up(Call& call, const char* name, void** function, int version, cuuint64_t flags, Word);

const Hooks& hooks() {
  static const Hooks* all = [] {
    auto* list = new Hooks{{"cuGetProcAddress", to<look_up>}};
    // The first that fits a name has it, so the patterns come last.
    for (auto part : {allocation_hooks, outside_hooks, query_hooks, legacy_ipc_hooks, lifetime_hooks,
                      work_hooks, room_hooks})
      std::ranges::copy(part(), std::back_inserter(*list));
    return list;
  }();
  return *all;
}

const Hook* hook_for(std::string_view name) {
  auto found = std::ranges::find_if(hooks(), [&](const Hook& hook) {
    return hook.name.ends_with('*') ? name.starts_with(hook.name.substr(0, hook.name.size() - 1))
                                    : name == hook.name;
  });
  return found == hooks().end() ? nullptr : &*found;
}

CUresult look_up(Call& call, const char* name, void** function, int version, cuuint64_t flags, Word) {
  CUresult result = call.pass_on();
  if (result != CUDA_SUCCESS || !*function) return result;
  if (const Hook* hook = hook_for(name); hook && version >= hook->since)
    *function = hook->bind(*function, flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
  return result;
}

void* replace_symbol(std::string_view symbol, void* real) {
  const Hook* hook = hook_for(symbol.substr(0, symbol.find('_')));
  if (!hook || (hook->since == kWideAddresses && !symbol.ends_with("_v2"))) return real;
  return hook->bind(real, symbol.ends_with("_ptsz") || symbol.ends_with("_ptds"));
}

void check_signatures() {
  int version = 0;
  cu().DriverGetVersion(&version);
  if (version <= kNewestKnown) return;
  for (const Hook& hook : hooks()) {
    if (hook.since == 0) continue;
    std::string name(hook.name);
    void *known = nullptr, *newest = nullptr;
    cu().GetProcAddress(name.c_str(), &known, kNewestKnown, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    cu().GetProcAddress(name.c_str(), &newest, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (known != newest) refuse("the driver's layout is unknown: it has a newer " + name + " than CUDA 13's");
  }
}

}  // namespace

void check() {
  if (has_started) return;
  if (!environment::allows_watch()) refuse("VRAMPOOL_INTERCEPT=0 is set");
  if (process.is_simulated()) refuse("the simulated device, which VRAMPOOL_BACKEND selects, has no driver");
  if (int count = 0; cu().DeviceGetCount(&count) != CUDA_ERROR_NOT_INITIALIZED)
    refuse(
        "CUDA has started already, and a runtime that has started keeps the driver's own addresses: call "
        "install() before anything asks about the GPU, or use `vrampool run`");
  check_signatures();
}

void start() {
  std::lock_guard lock(starting);
  if (has_started) return;
  check();
  redirect_symbols(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), replace_symbol);
  has_started = true;
}

bool is_on() { return has_started; }

void pool_everything() { has_everything = true; }
bool pools_everything() { return has_everything.load(std::memory_order_relaxed); }

}  // namespace vrampool::core::watch
