// The variants of calls in which stream 0 is the thread's own.
#include "machine.hpp"

using stand_in::per_thread;

CUresult cuStreamGetId_ptsz(CUstream stream, unsigned long long* id) {
  return cuStreamGetId(per_thread(stream), id);
}
CUresult cuStreamGetCtx_ptsz(CUstream stream, CUcontext* context) {
  return cuStreamGetCtx(per_thread(stream), context);
}
CUresult cuStreamQuery_ptsz(CUstream stream) { return cuStreamQuery(per_thread(stream)); }
CUresult cuStreamSynchronize_ptsz(CUstream stream) { return cuStreamSynchronize(per_thread(stream)); }
CUresult cuStreamWaitEvent_ptsz(CUstream stream, CUevent event, unsigned flags) {
  return cuStreamWaitEvent(per_thread(stream), event, flags);
}
CUresult cuEventRecord_ptsz(CUevent event, CUstream stream) {
  return cuEventRecord(event, per_thread(stream));
}

CUresult cuStreamBeginCapture_v2_ptsz(CUstream stream, CUstreamCaptureMode mode) {
  return cuStreamBeginCapture_v2(per_thread(stream), mode);
}
CUresult cuStreamBeginCaptureToGraph_ptsz(CUstream stream, CUgraph graph, const CUgraphNode* nodes,
                                          const CUgraphEdgeData* edges, size_t count,
                                          CUstreamCaptureMode mode) {
  return cuStreamBeginCaptureToGraph(per_thread(stream), graph, nodes, edges, count, mode);
}
CUresult cuStreamEndCapture_ptsz(CUstream stream, CUgraph* graph) {
  return cuStreamEndCapture(per_thread(stream), graph);
}
CUresult cuStreamIsCapturing_ptsz(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamIsCapturing(per_thread(stream), status);
}
CUresult cuGraphLaunch_ptsz(CUgraphExec executable, CUstream stream) {
  return cuGraphLaunch(executable, per_thread(stream));
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr* start, size_t size, CUstream stream) {
  return cuMemAllocAsync(start, size, per_thread(stream));
}
CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr* start, size_t size, CUmemoryPool pool, CUstream stream) {
  return cuMemAllocFromPoolAsync(start, size, pool, per_thread(stream));
}
CUresult cuMemFreeAsync_ptsz(CUdeviceptr start, CUstream stream) {
  return cuMemFreeAsync(start, per_thread(stream));
}

CUresult cuMemcpyAsync_ptsz(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyAsync(to, from, size, per_thread(stream));
}
CUresult cuMemsetD8Async_ptsz(CUdeviceptr start, unsigned char value, size_t size, CUstream stream) {
  return cuMemsetD8Async(start, value, size, per_thread(stream));
}
CUresult cuLaunchKernel_ptsz(CUfunction function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                             unsigned threads_x, unsigned threads_y, unsigned threads_z,
                             unsigned shared_bytes, CUstream stream, void** parameters, void** extra) {
  return cuLaunchKernel(function, blocks_x, blocks_y, blocks_z, threads_x, threads_y, threads_z, shared_bytes,
                        per_thread(stream), parameters, extra);
}
