#include "intercept/work/arguments.hpp"

namespace vrampool::core::watch {
namespace {

std::atomic<uint64_t> unloads = 0;

// Nothing says which kind of handle it is, and the driver refuses the other kind.
std::vector<size_t> ask_for_sizes(CUfunction function) {
  std::vector<size_t> sizes;
  size_t offset = 0, size = 0;
  while (!cu().KernelGetParamInfo(reinterpret_cast<CUkernel>(function), sizes.size(), &offset, &size))
    sizes.push_back(size);
  if (sizes.empty())
    while (!cu().FuncGetParamInfo(function, sizes.size(), &offset, &size)) sizes.push_back(size);
  return sizes;
}

}  // namespace

std::span<const Address> arguments_in(void** extra) {
  const Address* words = nullptr;
  size_t size = 0;
  for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) words = static_cast<const Address*>(extra[1]);
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<const size_t*>(extra[1]);
  }
  return {words, words ? size / sizeof *words : 0};
}

void name_arguments(Names& names, CUfunction function, void** arguments, void** extra) {
  names.kernel = reinterpret_cast<uintptr_t>(function);
  if (!arguments || !function) {
    std::span buffer = arguments_in(extra);  // the caller's, which may be unaligned
    return names.scan(buffer.data(), buffer.size_bytes());
  }
  // Never destroyed, since launches still arrive while a process exits.
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<CUfunction, std::vector<size_t>>;
  static uint64_t unloads_seen = 0;
  std::unique_lock lock(mutex);
  if (uint64_t now = unloads; std::exchange(unloads_seen, now) != now) known.clear();
  auto found = known.find(function);
  if (found == known.end()) {
    lock.unlock();  // the driver may load the kernel first, which waits for the device
    std::vector<size_t> sizes = ask_for_sizes(function);
    lock.lock();
    found = known.insert_or_assign(function, std::move(sizes)).first;
  }
  for (size_t size : found->second) names.scan(*arguments++, size);
}

void forget_kernels() { ++unloads; }

}  // namespace vrampool::core::watch
