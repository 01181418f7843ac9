// The launches of kernels and graphs.
#include <cstdio>

#include "intercept/askers.hpp"
#include "intercept/room.hpp"
#include "intercept/watch.hpp"
#include "intercept/work/arguments.hpp"
#include "intercept/work/work.hpp"

namespace vrampool::core::watch {
namespace {

std::atomic<uint64_t> launches = 0;

// Only tests read it, so a count that two threads share is better than a locked instruction.
void count_launch() {
  launches.store(launches.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

// Nearly every launch has only to pass the gate. After the driver's own code, each further call would cost
// some 20 ns in wrong predictions, so this makes none.
struct PlainLaunch {
  [[gnu::always_inline]] static bool enter() {
    Gate& gate = process.residency.gate;
    if (!gate.try_enter_unlisted()) return false;
    if (!process.residency.has_any_to_heed() && !process.work_log.is_kept()) [[likely]]
      return count_launch(), true;
    return gate.leave_unlisted(), false;
  }
  [[gnu::always_inline]] static void leave() { process.residency.gate.leave_unlisted(); }
};

// A posted receive may end only after this thread has gone on. So the log leaves it out, unless it is seen to
// use memory that the log is kept for.
[[gnu::cold]] bool leaves_log_out(const Call& call, Stream stream, void** extra) {
  std::span arguments = asker_of(call).waits_for_ranks ? arguments_in(extra) : std::span<const Address>();
  if (arguments.empty()) return false;
  process.work_log.let_go_of(stream);
  return !process.work_log.is_kept_for_any(arguments);
}

template <class Name>
CUresult launch_on(Call& call, CUstream handle, void** extra, Name name_words) {
  count_launch();
  Stream stream = call.stream(handle);
  auto name = [&](Names& names) { names.stream = stream, name_words(names); };
  // A launch has done nothing when it runs out of memory.
  auto pass_on = [&] { return pass_on_with_room(call, Kind::device, kAnyDevice, 0); };
  if (process.work_log.is_kept() && leaves_log_out(call, stream, extra)) return as_work(call, name, pass_on);
  return queue(call, stream, name, pass_on);
}

CUresult launch_kernel(Call& call, CUfunction function, CUstream stream, void** arguments, void** extra) {
  return launch_on(call, stream, extra,
                   [=](Names& names) { name_arguments(names, function, arguments, extra); });
}

// The seven between are the sizes of the grid, the block and the shared memory.
using Size = unsigned;

CUresult launch(Call& call, CUfunction function, Size, Size, Size, Size, Size, Size, Size, CUstream stream,
                void** arguments, void** extra) {
  return launch_kernel(call, function, stream, arguments, extra);
}

CUresult launch_cooperative(Call& call, CUfunction function, Size, Size, Size, Size, Size, Size, Size,
                            CUstream stream, void** arguments) {
  return launch_kernel(call, function, stream, arguments, nullptr);
}

CUresult launch_configured(Call& call, const CUlaunchConfig* config, CUfunction function, void** arguments,
                           void** extra) {
  return config ? launch_kernel(call, function, config->hStream, arguments, extra) : call.pass_on();
}

CUresult launch_graph(Call& call, CUgraphExec graph, CUstream stream) {
  if (process.residency.has_any_to_heed() && !comes_from_a_tool(call))
    if (std::optional<CUresult> result = launch_in_pieces(graph, call.stream(stream)))
      return count_launch(), *result;
  return launch_on(call, stream, nullptr, [=](Names& names) { name_graph(names, graph); });
}

// Before the call, and after it too, since another thread may look the kernels up meanwhile.
CUresult unload(Call& call, Word) {
  forget_kernels();
  call.pass_on();
  forget_kernels();
  return call.pass_on_once();
}

}  // namespace

uint64_t launches_seen() { return launches; }

bool comes_from_a_tool(const Call& call) { return asker_of(call).is_a_tool; }

// The caller gets no more than a code, and would blame its own call.
CUresult refuse_work(const std::exception& cause) noexcept {
  std::fprintf(stderr, "vrampool: can't wake for GPU work: %s\n", cause.what());
  auto* error = dynamic_cast<const Error*>(&cause);
  return error && error->status == VRAMPOOL_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
}

Hooks launch_hooks() {
  return {{"cuLaunchKernel", to<launch, 4, PlainLaunch>},
          {"cuLaunchKernelEx", to<launch_configured, 4, PlainLaunch>},
          {"cuLaunchCooperativeKernel", to<launch_cooperative, 4, PlainLaunch>},
          {"cuGraphLaunch", to<launch_graph, 4, PlainLaunch>},
          {"cuModuleUnload", to<unload>},
          {"cuLibraryUnload", to<unload>}};
}

}  // namespace vrampool::core::watch
