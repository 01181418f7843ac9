#include "intercept/work.hpp"

#include <cstdio>

#include "intercept/askers.hpp"
#include "intercept/room.hpp"

namespace vrampool::core::watch {
namespace {

// No function of the driver that is listed below takes more arguments than its hook.
CUresult launch(Call& call, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) {
  return as_work(call, [&] { return pass_on_with_room(call, Kind::device, kAnyDevice, 0); });
}

CUresult use(Call& call, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) {
  return as_work(call, [&] { return call.pass_on(); });
}

CUresult describe_tensor(Call& call, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word,
                         Word, Word, Word, Word) {
  return as_work(call, [&] { return call.pass_on(); });
}

}  // namespace

bool comes_from_a_tool(const Call& call) { return Contexts::is_in_scope() || asker_of(call).is_a_tool; }

// The caller gets no more than a code, and would blame its own call.
CUresult refuse_work(const std::exception& cause) noexcept {
  std::fprintf(stderr, "vrampool: can't wake for GPU work: %s\n", cause.what());
  auto* error = dynamic_cast<const Error*>(&cause);
  return error && error->status == VRAMPOOL_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
}

Hooks work_hooks() {
  Hooks hooks{{"cuTensorMap*", to<describe_tensor>}};
  // Each has done nothing when it runs out of memory.
  for (const char* name : {"cuLaunchKernel*", "cuLaunchCooperativeKernel", "cuGraphInstantiate*",
                           "cuGraphUpload", "cuGraphLaunch"})
    hooks.push_back({name, to<launch, 64>});
  // Some queue nothing, but the driver looks at the addresses that they are given.
  for (const char* name : {"cuMemcpy*",
                           "cuMemset*",
                           "cuMemBatchDecompressAsync",
                           "cuMemGetHandleForAddressRange",
                           "cuFabricCpy*",
                           "cuMulticastBindAddr",
                           "cuLogicalEndpointBindAddr",
                           "cuLaunch",
                           "cuLaunchGrid*",
                           "cuLaunchCooperativeKernelMultiDevice",
                           "cuStreamWaitValue*",
                           "cuStreamWriteValue*",
                           "cuStreamBatchMemOp",
                           "cuTexObjectCreate",
                           "cuTexRefSetAddress",
                           "cuTexRefSetAddress2D",
                           "cuGraphClone",
                           "cuGraphAddNode",
                           "cuGraphAddMemcpyNode",
                           "cuGraphAddMemsetNode",
                           "cuGraphAddBatchMemOpNode",
                           "cuGraphAddChildGraphNode",
                           "cuGraphNodeSetParams",
                           "cuGraphMemcpyNodeSetParams",
                           "cuGraphMemsetNodeSetParams",
                           "cuGraphBatchMemOpNodeSetParams",
                           "cuGraphExecUpdate",
                           "cuGraphExecNodeSetParams",
                           "cuGraphExecMemcpyNodeSetParams",
                           "cuGraphExecMemsetNodeSetParams",
                           "cuGraphExecBatchMemOpNodeSetParams",
                           "cuGraphExecChildGraphNodeSetParams"})
    hooks.push_back({name, to<use, 384>});
  return hooks;
}

}  // namespace vrampool::core::watch
