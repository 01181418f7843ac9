// Copies, fills and every other call that takes a block's address. No function of the driver that is listed
// below takes more arguments than its hook.
#include "intercept/work/work.hpp"

namespace vrampool::core::watch {
namespace {

using Arguments = std::array<Word, 11>;

// Each finds the addresses in one kind of call.
template <size_t kCount>
void among_first(Names& names, const Arguments& all) {
  names.scan(all.data(), kCount * sizeof(Word));
}

template <class Entry>
void scan_list(Names& names, Word list, size_t count) {
  names.scan(reinterpret_cast<void*>(list), count * sizeof(Entry));
}

template <class Structure>
void in_structure(Names& names, const Arguments& all) {
  scan_list<Structure>(names, all[0], 1);
}

void in_two_lists(Names& names, const Arguments& all) {
  for (Word list : {all[0], all[1]}) scan_list<Address>(names, list, all[3]);
}
void in_3d_batch(Names& names, const Arguments& all) {
  scan_list<CUDA_MEMCPY3D_BATCH_OP>(names, all[1], all[0]);
}
void in_operations(Names& names, const Arguments& all) {
  scan_list<CUstreamBatchMemOpParams>(names, all[2], static_cast<unsigned>(all[1]));
}
void in_decompressions(Names& names, const Arguments& all) {
  scan_list<CUmemDecompressParams>(names, all[0], all[1]);
}

// In place of the position of the stream among the arguments.
constexpr int kDefaultStream = -1, kAnyStream = -2;

template <int kStream, void (*find)(Names&, const Arguments&) = among_first<std::max(kStream, 0)>>
CUresult copy(Call& call, Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j,
              Word k) {
  Arguments all{a, b, c, d, e, f, g, h, i, j, k};
  auto name = [&](Names& names) { find(names, all); };
  auto pass_on = [&] { return call.pass_on(); };
  if (kStream == kAnyStream) return queue(call, std::nullopt, name, pass_on);
  return queue(call,
               call.stream(kStream < 0 ? nullptr : reinterpret_cast<CUstream>(all[std::max(kStream, 0)])),
               name, pass_on);
}

// It queues nothing that a drop should wait for, but the driver looks at the addresses that it is given.
CUresult use(Call& call, Word a, Word b, Word c, Word d, Word, Word, Word, Word, Word, Word, Word, Word, Word,
             Word, Word, Word) {
  return as_work(
      call, [&](Names& names) { among_first<4>(names, {a, b, c, d}); }, [&] { return call.pass_on(); });
}

CUresult create_texture(Call& call, Word, const CUDA_RESOURCE_DESC* resource, Word, Word) {
  return as_work(
      call, [&](Names& names) { names.scan(resource, sizeof *resource); }, [&] { return call.pass_on(); });
}

}  // namespace

Hooks copy_hooks() {
  Hooks hooks;
  auto add = [&](auto bind, std::initializer_list<const char*> names) {
    for (const char* name : names) hooks.push_back({name, bind});
  };
  add(to<copy<0, among_first<2>>, 16>,
      {"cuStreamWriteValue32", "cuStreamWriteValue32_v2", "cuStreamWriteValue64", "cuStreamWriteValue64_v2"});
  add(to<copy<0, in_operations>>, {"cuStreamBatchMemOp", "cuStreamBatchMemOp_v2"});
  add(to<copy<1, in_structure<CUDA_MEMCPY2D>>>, {"cuMemcpy2DAsync_v2"});
  add(to<copy<1, in_structure<CUDA_MEMCPY3D>>>, {"cuMemcpy3DAsync_v2", "cuMemcpy3DPeerAsync"});
  add(to<copy<2, in_structure<CUDA_MEMCPY3D_BATCH_OP>>>, {"cuMemcpy3DWithAttributesAsync"});
  add(to<copy<3>, 16>, {"cuMemcpyAsync", "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2",
                        "cuMemcpyDtoDAsync_v2", "cuMemsetD8Async", "cuMemsetD16Async", "cuMemsetD32Async"});
  add(to<copy<3, in_3d_batch>>, {"cuMemcpy3DBatchAsync_v2"});
  add(to<copy<4, in_3d_batch>>, {"cuMemcpy3DBatchAsync"});
  add(to<copy<4, in_decompressions>>, {"cuMemBatchDecompressAsync"});
  add(to<copy<4>>, {"cuMemcpyWithAttributesAsync", "cuMemcpyHtoAAsync_v2", "cuMemcpyAtoHAsync_v2"});
  add(to<copy<5>, 16>,
      {"cuMemcpyPeerAsync", "cuMemsetD2D8Async", "cuMemsetD2D16Async", "cuMemsetD2D32Async"});
  add(to<copy<7, in_two_lists>>, {"cuMemcpyBatchAsync_v2"});
  add(to<copy<8, in_two_lists>>, {"cuMemcpyBatchAsync"});
  add(to<copy<kDefaultStream, in_structure<CUDA_MEMCPY2D>>>, {"cuMemcpy2D_v2", "cuMemcpy2DUnaligned_v2"});
  add(to<copy<kDefaultStream, in_structure<CUDA_MEMCPY3D>>>, {"cuMemcpy3D_v2", "cuMemcpy3DPeer"});
  add(to<copy<kDefaultStream, among_first<3>>, 40>,
      {"cuMemcpy", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2", "cuMemcpyDtoD_v2", "cuMemcpyPeer", "cuMemcpyAtoA_v2",
       "cuMemcpyAtoD_v2", "cuMemcpyAtoH_v2", "cuMemcpyDtoA_v2", "cuMemcpyHtoA_v2", "cuMemsetD8_v2",
       "cuMemsetD16_v2", "cuMemsetD32_v2", "cuMemsetD2D8_v2", "cuMemsetD2D16_v2", "cuMemsetD2D32_v2"});
  // Those from before CUDA 4, and any that are newer than the lists above.
  add(to<copy<kAnyStream, among_first<4>>, 96>,
      {"cuMemcpy*", "cuMemset*", "cuMemBatchDecompressAsync_*", "cuFabricCpy*", "cuLaunch_*", "cuLaunchGrid*",
       "cuLaunchKernel*", "cuLaunchCooperativeKernel*", "cuGraphLaunch_*", "cuStreamWriteValue*",
       "cuStreamBatchMemOp_*"});
  add(to<create_texture>, {"cuTexObjectCreate"});
  add(to<use, 96>, {"cuTensorMap*", "cuStreamWaitValue*", "cuTexObjectCreate_*", "cuTexRefSetAddress*",
                    "cuGraphClone_*", "cuGraphAddNode_*", "cuGraphAddMemcpyNode_*", "cuGraphAddMemsetNode_*",
                    "cuGraphAddBatchMemOpNode_*", "cuGraphAddChildGraphNode_*", "cuGraphNodeSetParams_*",
                    "cuGraphMemcpyNodeSetParams_*", "cuGraphMemsetNodeSetParams_*",
                    "cuGraphBatchMemOpNodeSetParams_*", "cuGraphExecBatchMemOpNodeSetParams_*"});
  return hooks;
}

}  // namespace vrampool::core::watch
