#include "intercept/askers.hpp"

#include <link.h>
#include <unwind.h>

#include <cerrno>

namespace vrampool::core::watch {
namespace {

constexpr std::string_view kRuntime = "libcudart",
                           kNeedTheDriver[] = {"libnccl",    "libnvshmem",   "libuct",     "libucm",
                                               "libucp",     "libucc",       "libcufile",  "libcupti",
                                               "libnvidia-", "libsanitizer", "libnvcuvid", "libnvoptix"};
constexpr std::string_view kWithHandles[] = {"libcublas",   "libcudnn",    "libcufft",   "libcurand",
                                             "libcusolver", "libcusparse", "libcutensor"};
constexpr std::string_view kTools[] = {"libcupti", "libsanitizer"};
constexpr std::pair<std::string_view, const char*> kKnownAs[] = {{"xla_cuda_plugin", "jax"}};

bool is_among(std::string_view name, std::span<const std::string_view> files) {
  return std::ranges::any_of(files, [&](auto file) { return name.starts_with(file); });
}

std::string name_of_object_at(Address code) {
  std::pair<Address, std::string_view> search{code, "unknown"};
  auto look = [](dl_phdr_info* object, size_t, void* data) {
    auto& [address, path] = *static_cast<decltype(search)*>(data);
    for (const ElfW(Phdr) & segment : std::span(object->dlpi_phdr, object->dlpi_phnum))
      if (segment.p_type == PT_LOAD && address - object->dlpi_addr - segment.p_vaddr < segment.p_memsz)
        return path = *object->dlpi_name ? object->dlpi_name : program_invocation_name, 1;
    return 0;
  };
  dl_iterate_phdr(look, &search);
  std::string_view name = search.second.substr(search.second.rfind('/') + 1);
  for (auto [file, library] : kKnownAs)
    if (name.starts_with(file)) return library;
  return std::string(name.substr(0, Owners::kLongestName));
}

Asker& asker_at(Address code) {
  static std::mutex mutex;
  static auto& by_code = *new std::unordered_map<Address, Asker*>;
  static auto& by_name = *new std::map<std::string, Asker>;
  if (std::lock_guard lock(mutex); by_code.contains(code)) return *by_code[code];
  std::string name = name_of_object_at(code);  // takes the loader's lock
  std::lock_guard lock(mutex);
  return *(by_code[code] = &by_name.try_emplace(name, name).first->second);
}

// Unwinding takes microseconds, which is more than an allocation. So a thread remembers where on its stack
// the asker's return address lay, and looks there when the same call comes from the same depth.
struct Sighting {
  const void* return_address = nullptr;
  const void* depth = nullptr;
  const Address* slot = nullptr;  // null if the asker called the driver itself
  Address code = 0;
  Asker* asker = nullptr;
};

[[gnu::no_sanitize_address]] Address word_at(const Address* slot) { return *slot; }

void pass_over_runtime(Sighting& seen) {
  struct Walk {
    Sighting& seen;
    bool has_left_hook = false;
  } walk{seen};
  auto step = [](_Unwind_Context* frame, void* data) {
    auto& [found, has_left_hook] = *static_cast<Walk*>(data);
    Address code = _Unwind_GetIP(frame);
    has_left_hook |= code == reinterpret_cast<Address>(found.return_address);
    if (!has_left_hook || !code || asker_at(code).name.starts_with(kRuntime)) return _URC_NO_REASON;
    found.asker = &asker_at(found.code = code);
    for (auto* slot = reinterpret_cast<const Address*>(_Unwind_GetCFA(frame));
         !found.slot && --slot > found.depth;)
      if (word_at(slot) == code) found.slot = slot;
    return _URC_END_OF_STACK;
  };
  _Unwind_Backtrace(step, &walk);
}

}  // namespace

Asker::Asker(std::string its_name)
    : name(std::move(its_name)),
      needs_the_driver(is_among(name, kNeedTheDriver)),
      stays_out_of_regions(is_among(name, kWithHandles)),
      is_a_tool(is_among(name, kTools)) {}

Owner Asker::owner() {
  if (int known = owner_.load(std::memory_order_acquire); known >= 0) return static_cast<Owner>(known);
  Owner made = process.owners.named(name);
  process.owners.waits_by_itself[made] = process.owners.is_watched[made] = true;
  owner_ = made;
  return made;
}

Asker& asker_of(const Call& call) {
  constexpr size_t kRemembered = 31;
  thread_local Sighting sightings[kRemembered];
  const void* depth = __builtin_frame_address(0);
  Sighting& seen =
      sightings[(reinterpret_cast<Address>(depth) ^ reinterpret_cast<Address>(call.return_address)) %
                kRemembered];
  if (seen.return_address == call.return_address && seen.depth == depth &&
      (!seen.slot || word_at(seen.slot) == seen.code))
    return *seen.asker;
  seen = {call.return_address, depth, nullptr, 0, &asker_at(reinterpret_cast<Address>(call.return_address))};
  if (seen.asker->name.starts_with(kRuntime)) pass_over_runtime(seen);
  return *seen.asker;
}

}  // namespace vrampool::core::watch
