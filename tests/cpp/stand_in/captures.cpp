// Captures, what invalidates them, and the graphs that they make.
#include "machine.hpp"

namespace stand_in {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::vector<Stream*> capturing_streams() {
  std::vector<Stream*> found;
  if (machine->captures.empty()) return found;
  for (auto& [handle, stream] : machine->streams)
    if (stream.capture) found.push_back(&stream);
  for (Context& context : machine->contexts)
    for (auto& [thread, stream] : context.per_thread)
      if (stream.capture) found.push_back(&stream);
  return found;
}

void begin(CUstream handle, CUstreamCaptureMode mode, CUgraph graph) {
  Stream& stream = stream_of(handle);
  require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
  require(&stream != &stream.context->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
  stream.capture =
      machine->captures.emplace_back(new Capture{++machine->serial, mode, std::this_thread::get_id(),
                                                 stream.id, graph ? graph : machine->graphs.add({})});
}

CUstreamCaptureStatus status_of(const Stream& stream) {
  if (&stream == &stream.context->legacy)
    for (Stream* other : capturing_streams())
      require(other->context != stream.context || !other->is_blocking, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream.capture) return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.capture->is_invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

}  // namespace

void forbid_by_capture_mode() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  forbid_while_capturing([](const Stream& stream) {
    const Capture& capture = *stream.capture;
    if (capture.thread == std::this_thread::get_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

void forbid_while_capturing(const std::function<bool(const Stream&)>& is_concerned) {
  bool is_forbidden = false;
  for (Stream* stream : capturing_streams())
    if (is_concerned(*stream)) is_forbidden = stream->capture->is_invalidated = true;
  require(!is_forbidden, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

Graph* graph_being_captured(Stream& stream) {
  if (!stream.capture) return nullptr;
  require(!stream.capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return &machine->graphs[stream.capture->graph];
}

}  // namespace stand_in

using namespace stand_in;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call([&] { std::swap(output(mode), thread_mode); });
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  return call([&] { begin(handle, mode, nullptr); });
}

CUresult cuStreamBeginCaptureToGraph(CUstream handle, CUgraph graph, const CUgraphNode*,
                                     const CUgraphEdgeData*, size_t, CUstreamCaptureMode mode) {
  return call([&] {
    require(graph);
    begin(handle, mode, graph);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return call([&] {
    Stream& stream = stream_of(handle);
    std::shared_ptr<Capture> capture = stream.capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    require(capture->origin == stream.id, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    for (Stream* member : capturing_streams())
      if (member->capture == capture) member->capture = nullptr;
    std::erase(machine->captures, capture);
    capture->has_ended = true;
    if (graph) *graph = capture->is_invalidated ? nullptr : capture->graph;
    if (capture->is_invalidated) machine->graphs.remove(capture->graph);
    require(!capture->is_invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return call([&] { output(status) = status_of(stream_of(handle)); });
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode**, const CUgraphEdgeData**, size_t*) {
  return call([&] {
    Stream& stream = stream_of(handle);
    if ((output(status) = status_of(stream)) != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (id) *id = stream.capture->id;
    if (graph) *graph = stream.capture->graph;
  });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  return call([&] { output(graph) = machine->graphs.add({}); });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call([&] { machine->graphs.remove(graph); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return call([&] { output(executable) = machine->executables.add(machine->graphs[graph]); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call([&] { machine->executables.remove(executable); });
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream handle) {
  return call([&] { machine->executables[executable], stream_of(handle); });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return call([&] {
    const Graph& graph = machine->executables[executable];
    for (size_t place = 0; place < graph.nodes.size(); ++place)
      if (!graph.disabled.contains(place)) submit(stream_of(handle), graph.nodes[place]);
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned count, unsigned) {
  return call([&] {
    require(object && destroy);
    require(count == 1, CUDA_ERROR_NOT_SUPPORTED);
    auto call_back = [=](void*) { machine->callbacks.emplace_back([=] { destroy(data); }); };
    *object = machine->user_objects.add({data, call_back});
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned) {
  return call([&] { machine->user_objects.remove(object); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned flags) {
  return call([&] {
    machine->graphs[graph].kept.push_back(machine->user_objects[object]);
    if (flags & CU_GRAPH_USER_OBJECT_MOVE) machine->user_objects.remove(object);
  });
}
