#include "intercept/work.hpp"

#include <cstdio>

#include "intercept/askers.hpp"
#include "intercept/room.hpp"
#include "intercept/watch.hpp"

namespace vrampool::core::watch {
namespace {

std::atomic<uint64_t> launches = 0;

// Tells the log which stream got the work, if anyone is keeping it. With no stream, it may be any.
template <class PassOn>
CUresult queue(Call& call, std::optional<Stream> stream, PassOn pass_on) {
  return as_work(call, [&] {
    CUresult result = pass_on();
    if (process.work_log.is_kept() && result == CUDA_SUCCESS) [[unlikely]]
      process.work_log.note(stream);
    return result;
  });
}

// Each launch has done nothing when it runs out of memory.
CUresult pass_on_launch(Call& call) { return pass_on_with_room(call, Kind::device, kAnyDevice, 0); }

// Empty unless they come as one buffer, as NCCL's do.
std::span<const Address> arguments_in(void** extra) {
  const Address* words = nullptr;
  size_t size = 0;
  for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) words = static_cast<const Address*>(extra[1]);
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<const size_t*>(extra[1]);
  }
  return {words, words ? size / sizeof *words : 0};
}

// A posted receive may end only after this thread has gone on. So the log leaves it out, unless it is seen to
// use memory that the log is kept for.
[[gnu::cold]] bool leaves_log_out(const Call& call, Stream stream, void** extra) {
  std::span arguments = asker_of(call).waits_for_ranks ? arguments_in(extra) : std::span<const Address>();
  if (arguments.empty()) return false;
  process.work_log.let_go_of(stream);
  return !process.work_log.is_kept_for_any(arguments);
}

CUresult launch_on(Call& call, CUstream handle, void** extra) {
  // Only tests read it, so a count that two threads share is better than a locked instruction.
  launches.store(launches.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  Stream stream = call.stream(handle);
  auto pass_on = [&] { return pass_on_launch(call); };
  if (process.work_log.is_kept() && leaves_log_out(call, stream, extra)) return as_work(call, pass_on);
  return queue(call, stream, pass_on);
}

// The seven between are the sizes of the grid, the block and the shared memory.
CUresult launch(Call& call, CUfunction, Word, Word, Word, Word, Word, Word, Word, CUstream stream, void**,
                void** extra) {
  return launch_on(call, stream, extra);
}

CUresult launch_cooperative(Call& call, CUfunction, Word, Word, Word, Word, Word, Word, Word, CUstream stream,
                            void**) {
  return launch_on(call, stream, nullptr);
}

CUresult launch_configured(Call& call, const CUlaunchConfig* config, CUfunction, void**, void** extra) {
  return config ? launch_on(call, config->hStream, extra) : call.pass_on();
}

CUresult launch_graph(Call& call, CUgraphExec, CUstream stream) { return launch_on(call, stream, nullptr); }

CUresult prepare_graph(Call& call, Word, Word, Word, Word, Word, Word) {
  return as_work(call, [&] { return pass_on_launch(call); });
}

// No function of the driver that is listed below takes more arguments than its hook.
template <size_t kPosition>
CUresult queue_on_argument(Call& call, Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h,
                           Word i) {
  auto handle = reinterpret_cast<CUstream>(std::array{a, b, c, d, e, f, g, h, i}[kPosition]);
  return queue(call, call.stream(handle), [&] { return call.pass_on(); });
}

CUresult queue_on_default(Call& call, Word, Word, Word, Word, Word) {
  return queue(call, call.stream(nullptr), [&] { return call.pass_on(); });
}

CUresult queue_anywhere(Call& call, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) {
  return queue(call, std::nullopt, [&] { return call.pass_on(); });
}

// It queues nothing that a drop should wait for, but the driver looks at the addresses that it is given.
CUresult use(Call& call, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word,
             Word, Word) {
  return as_work(call, [&] { return call.pass_on(); });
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

Hooks work_hooks() {
  Hooks hooks;
  auto add = [&](auto bind, std::initializer_list<const char*> names) {
    for (const char* name : names) hooks.push_back({name, bind});
  };
  add(to<launch>, {"cuLaunchKernel"});
  add(to<launch_configured>, {"cuLaunchKernelEx"});
  add(to<launch_cooperative>, {"cuLaunchCooperativeKernel"});
  add(to<launch_graph>, {"cuGraphLaunch"});
  add(to<prepare_graph, 24>, {"cuGraphInstantiate*", "cuGraphUpload_*"});
  add(to<queue_on_argument<0>, 16>,
      {"cuStreamWriteValue32", "cuStreamWriteValue32_v2", "cuStreamWriteValue64", "cuStreamWriteValue64_v2",
       "cuStreamBatchMemOp", "cuStreamBatchMemOp_v2"});
  add(to<queue_on_argument<1>>, {"cuMemcpy2DAsync_v2", "cuMemcpy3DAsync_v2", "cuMemcpy3DPeerAsync"});
  add(to<queue_on_argument<2>>, {"cuMemcpy3DWithAttributesAsync"});
  add(to<queue_on_argument<3>, 16>,
      {"cuMemcpyAsync", "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2",
       "cuMemcpy3DBatchAsync_v2", "cuMemsetD8Async", "cuMemsetD16Async", "cuMemsetD32Async"});
  add(to<queue_on_argument<4>, 16>,
      {"cuMemcpyWithAttributesAsync", "cuMemcpy3DBatchAsync", "cuMemcpyHtoAAsync_v2", "cuMemcpyAtoHAsync_v2",
       "cuMemBatchDecompressAsync"});
  add(to<queue_on_argument<5>>,
      {"cuMemcpyPeerAsync", "cuMemsetD2D8Async", "cuMemsetD2D16Async", "cuMemsetD2D32Async"});
  add(to<queue_on_argument<7>>, {"cuMemcpyBatchAsync_v2"});
  add(to<queue_on_argument<8>>, {"cuMemcpyBatchAsync"});
  add(to<queue_on_default, 40>,
      {"cuMemcpy",        "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2",        "cuMemcpyDtoD_v2",
       "cuMemcpyPeer",    "cuMemcpy2D_v2",   "cuMemcpy2DUnaligned_v2", "cuMemcpy3D_v2",
       "cuMemcpy3DPeer",  "cuMemcpyAtoA_v2", "cuMemcpyAtoD_v2",        "cuMemcpyAtoH_v2",
       "cuMemcpyDtoA_v2", "cuMemcpyHtoA_v2", "cuMemsetD8_v2",          "cuMemsetD16_v2",
       "cuMemsetD32_v2",  "cuMemsetD2D8_v2", "cuMemsetD2D16_v2",       "cuMemsetD2D32_v2"});
  // Those from before CUDA 4, and any that are newer than the lists above.
  add(to<queue_anywhere, 96>, {"cuMemcpy*", "cuMemset*", "cuMemBatchDecompressAsync_*", "cuFabricCpy*",
                               "cuLaunch_*", "cuLaunchGrid*", "cuLaunchKernel*", "cuLaunchCooperativeKernel*",
                               "cuGraphLaunch_*", "cuStreamWriteValue*", "cuStreamBatchMemOp_*"});
  add(to<use, 96>, {"cuTensorMap*",
                    "cuStreamWaitValue*",
                    "cuTexObjectCreate_*",
                    "cuTexRefSetAddress*",
                    "cuGraphClone_*",
                    "cuGraphAddNode_*",
                    "cuGraphAddMemcpyNode_*",
                    "cuGraphAddMemsetNode_*",
                    "cuGraphAddBatchMemOpNode_*",
                    "cuGraphAddChildGraphNode_*",
                    "cuGraphNodeSetParams_*",
                    "cuGraphMemcpyNodeSetParams_*",
                    "cuGraphMemsetNodeSetParams_*",
                    "cuGraphBatchMemOpNodeSetParams_*",
                    "cuGraphExecUpdate_*",
                    "cuGraphExecNodeSetParams_*",
                    "cuGraphExecMemcpyNodeSetParams_*",
                    "cuGraphExecMemsetNodeSetParams_*",
                    "cuGraphExecBatchMemOpNodeSetParams_*",
                    "cuGraphExecChildGraphNodeSetParams_*"});
  return hooks;
}

}  // namespace vrampool::core::watch
