// Streams and events.
#include "machine.hpp"

namespace stand_in {
namespace {

bool is_legacy(const Stream& stream) { return &stream == &stream.context->legacy; }

void follow(Stream& follower, Stream& leader) {
  if (machine->queues.is_idle(leader.id, place_of(leader))) return;
  core::Event event = machine->queues.record_event(leader.id, place_of(leader));
  machine->queues.wait_on_stream(follower.id, place_of(follower), event);
  machine->queues.destroy_event(event);
}

// The legacy stream and its context's blocking streams wait for each other.
void order_with_legacy_stream(Stream& stream) {
  Context& context = *stream.context;
  if (!is_legacy(stream)) return stream.is_blocking ? follow(stream, context.legacy) : void();
  auto is_joined = [&](const Stream& other) { return other.context == &context && other.is_blocking; };
  try {
    forbid_while_capturing(is_joined);
  } catch (CUresult) {
    throw CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  for (auto& [handle, other] : machine->streams)
    if (is_joined(other)) follow(stream, other);
  for (auto& [thread, other] : context.per_thread) follow(stream, other);
}

void wait_for(core::Event event) {
  machine->queues.wait_on_host(event);
  machine->queues.destroy_event(event);
}

void answer_poll(bool has_finished) {
  for (Delay& delay : machine->delays) delay.polls_left -= !has_finished;
  require(has_finished, CUDA_ERROR_NOT_READY);
}

Stream& stream_outside_capture(CUstream handle) {
  Stream& stream = stream_of(handle);
  forbid_while_capturing([&](const Stream& other) { return &other == &stream; });
  return stream;
}

Event& event_outside_capture(CUevent handle) {
  Event& event = machine->events[handle];
  if (event.capture) event.capture->is_invalidated = true;
  require(!event.capture, CUDA_ERROR_CAPTURED_EVENT);
  forbid_by_capture_mode();
  return event;
}

void set(Event& event, core::Event recording, std::shared_ptr<Capture> capture) {
  machine->queues.destroy_event(event.recording);
  event = {event.context, recording, std::move(capture)};
}

}  // namespace

Stream& stream_of(CUstream handle) {
  if (!handle || handle == CU_STREAM_LEGACY) return current_context().legacy;
  if (handle != CU_STREAM_PER_THREAD) return machine->streams[handle];
  thread_local const uint64_t thread = ++machine->serial;  // the system recycles its own ids
  Context& context = current_context();
  return context.per_thread.try_emplace(thread, Stream{++machine->serial, &context}).first->second;
}

core::Event record(Stream& stream) {
  order_with_legacy_stream(stream);
  return machine->queues.record_event(stream.id, place_of(stream));
}

void submit(Stream& stream, const std::function<Work()>& describe) {
  if (Graph* graph = graph_being_captured(stream)) return graph->nodes.push_back(describe);
  order_with_legacy_stream(stream);
  Work work = describe();
  try {
    for (auto& access : work.accesses)
      access.extents = machine->memory.locate(access.start, access.size, stream.context->device);
  } catch (const core::Error& error) {
    misuse(error.what());
  }
  machine->queues.queue(stream.id, place_of(stream), std::move(work));
}

void finish(Stream& stream) { wait_for(record(stream)); }
void finish(Context& context) { wait_for(machine->queues.record_device_event(context.id, {})); }

}  // namespace stand_in

using namespace stand_in;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return call([&] {
    Stream stream{++machine->serial, &current_context(), !(flags & CU_STREAM_NON_BLOCKING)};
    require(handle && flags <= CU_STREAM_NON_BLOCKING);
    *handle = machine->streams.add(stream);
  });
}

CUresult cuStreamDestroy_v2(CUstream handle) {
  return call([&] {
    require(handle > CU_STREAM_PER_THREAD, CUDA_ERROR_INVALID_HANDLE);
    Stream& stream = machine->streams[handle];
    if (stream.capture && stream.capture->origin == stream.id) std::erase(machine->captures, stream.capture);
    machine->streams.remove(handle);
  });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return call([&] { output(id) = stream_outside_capture(handle).id; });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return call([&] { output(context) = handle_of(stream_of(handle).context); });
}

CUresult cuStreamGetGreenCtx(CUstream handle, CUgreenCtx* green) {
  return call([&] {
    stream_of(handle);
    output(green) = nullptr;
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return call([&] {
    Stream& stream = stream_outside_capture(handle);
    forbid_by_capture_mode();
    order_with_legacy_stream(stream);
    answer_poll(machine->queues.is_idle(stream.id, place_of(stream)));
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return call([&] {
    Stream& stream = stream_outside_capture(handle);
    forbid_by_capture_mode();
    finish(stream);
    trim_pools_to_thresholds();
  });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned) {
  return call([&] {
    Stream& stream = stream_of(handle);
    Event& event = machine->events[event_handle];
    if (event.capture) {
      require(!event.capture->has_ended);
      stream.capture = event.capture;
    } else if (stream.capture) {
      stream.capture->is_invalidated = true;
      throw CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
    } else if (event.recording) {
      order_with_legacy_stream(stream);
      machine->queues.wait_on_stream(stream.id, place_of(stream), event.recording);
    }
  });
}

CUresult cuEventCreate(CUevent* handle, unsigned) {
  return call([&] {
    require(handle);
    *handle = machine->events.add({&current_context()});
  });
}

CUresult cuEventDestroy_v2(CUevent handle) {
  return call([&] {
    machine->queues.destroy_event(machine->events[handle].recording);
    machine->events.remove(handle);
  });
}

CUresult cuEventRecord(CUevent event_handle, CUstream handle) {
  return call([&] {
    Event& event = machine->events[event_handle];
    Stream& stream = stream_of(handle);
    require(event.context == stream.context, CUDA_ERROR_INVALID_HANDLE);
    set(event, graph_being_captured(stream) ? 0 : record(stream), stream.capture);
    event.nanoseconds = machine->nanoseconds;
  });
}

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call([&] {
    output(milliseconds) =
        static_cast<float>((machine->events[end].nanoseconds - machine->events[start].nanoseconds) / 1e6);
  });
}

CUresult cuCtxRecordEvent(CUcontext handle, CUevent event_handle) {
  return call([&] {
    Context& context = live_context(handle);
    Event& event = machine->events[event_handle];
    require(event.context == &context, CUDA_ERROR_INVALID_HANDLE);
    forbid_while_capturing([&](const Stream& stream) { return stream.context == &context; });
    set(event, machine->queues.record_device_event(context.id, {}), nullptr);
  });
}

CUresult cuEventQuery(CUevent handle) {
  return call([&] {
    core::Event recording = event_outside_capture(handle).recording;
    answer_poll(!recording || machine->queues.has_finished(recording));
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return call([&] {
    if (core::Event recording = event_outside_capture(handle).recording)
      machine->queues.wait_on_host(recording);
  });
}
