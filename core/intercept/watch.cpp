// Places the hooks, and checks that they work.
#include <set>

#include "intercept/hook.hpp"
#include "intercept/patching/detours.hpp"

namespace vrampool::core::watch {
namespace {

std::atomic<bool> has_seen_a_call = false;

CUresult get_version(Call& call, int*) { return has_seen_a_call = true, call.pass_on(); }

Hooks all_hooks() {
  Hooks hooks{{"cuDriverGetVersion", to<get_version>}};
  // The first that fits a name has it, so the patterns come last.
  for (auto part : {allocation_hooks, outside_hooks, query_hooks, exposure_hooks, legacy_ipc_hooks,
                    lifetime_hooks, launch_hooks, graph_hooks, copy_hooks, room_hooks, sharing_hooks})
    std::ranges::copy(part(), std::back_inserter(hooks));
  return hooks;
}

bool fits(std::string_view pattern, std::string_view name) {
  if (!pattern.ends_with('*')) return name == pattern;
  pattern.remove_suffix(1);
  return name.starts_with(pattern) ||
         (pattern.ends_with('_') && name == pattern.substr(0, pattern.size() - 1));
}

Function exported(const LoadedObject& object, std::string_view name) {
  for (const Function& function : object.exported_functions())
    if (function.name == name) return function;
  refuse("the driver's layout is unknown: it does not export " + std::string(name));
}

// Asks libcuda.so.1 itself, since a preloaded library may answer for dlsym.
class LookUp {
 public:
  LookUp() {
    std::optional<LoadedObject> library = LoadedObject::open("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!library) refuse("the loader does not say where the driver lies");
    look_up_ = reinterpret_cast<PFN_cuGetProcAddress_v12000>(exported(*library, "cuGetProcAddress_v2").start);
    cu().DriverGetVersion(&version_);
  }

  // What a program for the driver's own version of CUDA gets, or 0.
  Address newest(std::string_view name, cuuint64_t flags = CU_GET_PROC_ADDRESS_LEGACY_STREAM) const {
    void* function = nullptr;
    look_up_(std::string(name.substr(0, name.find('_'))).c_str(), &function, version_, flags, nullptr);
    return reinterpret_cast<Address>(function);
  }

 private:
  PFN_cuGetProcAddress_v12000 look_up_;
  int version_ = 0;
};

// A newer form of a call, or one that is not exported, would go round the hooks.
void require_no_way_round(std::span<const Detour> detours, const LookUp& look_up) {
  std::set<Address> hooked{0};
  for (const Detour& detour : detours) hooked.insert(detour.entry.start);
  for (const Detour& detour : detours)
    for (auto flags : {CU_GET_PROC_ADDRESS_LEGACY_STREAM, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM})
      if (!hooked.contains(look_up.newest(detour.entry.name, flags)))
        refuse("the driver has a form of " + std::string(detour.entry.name) + " that vrampool does not know");
}

void place_hooks() {
  LookUp look_up;
  // Under WSL, libcuda.so.1 only loads the library that has the entries.
  std::optional<LoadedObject> driver = LoadedObject::holding(look_up.newest("cuLaunchKernel"));
  if (!driver) refuse("the driver's layout is unknown: no library holds its cuLaunchKernel");
  Hooks hooks = all_hooks();
  std::vector<Detour> detours;
  for (const Function& entry : driver->exported_functions()) {
    bool is_per_thread = entry.name.ends_with("_ptsz") || entry.name.ends_with("_ptds");
    std::string_view name = entry.name.substr(0, is_per_thread ? entry.name.rfind('_') : entry.name.size());
    auto hook = std::ranges::find_if(hooks, [&](const Hook& one) { return fits(one.name, name); });
    if (hook != hooks.end())
      detours.push_back({entry, [=](void* const* slot) { return hook->bind(slot, is_per_thread); }});
  }
  auto probe = reinterpret_cast<PFN_cuDriverGetVersion_v2020>(exported(*driver, "cuDriverGetVersion").start);
  require_no_way_round(detours, look_up);
  make_detours(*driver, detours);
  if (int version = 0; probe(&version), !has_seen_a_call) refuse("the driver's calls do not reach the hooks");
}

std::string try_once() {
  static const auto& obstacle = *new std::string([] {
    try {
      return place_hooks(), std::string();
    } catch (const Error& error) {
      return std::string(error.what());
    }
  }());
  return obstacle;
}

[[gnu::constructor]] void offer_to_process() {
  Process::place_hooks = try_once;
  Process::prepare_for_checkpoint = prepare_for_checkpoint;
}

}  // namespace
}  // namespace vrampool::core::watch
