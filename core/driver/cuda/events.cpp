#include "driver/cuda/events.hpp"

#include <chrono>
#include <thread>

namespace vrampool::core {

void Events::stamp(Part& part) const {
  cu_.CtxGetDevice(&part.device);
  part.life = contexts_.life_of(part.device);
}

bool Events::is_gone(const Part& part) const {
  return part.context ? !part.context->is_alive() : part.life != contexts_.life_of(part.device);
}

std::unique_lock<std::recursive_mutex> Events::hold(const Part& part) {
  return part.context ? std::unique_lock(part.context->mutex) : std::unique_lock<std::recursive_mutex>();
}

// Makes an event in the part's context, or else the current one, and has it recorded. A failure leaves none.
template <class Record>
CUresult Events::fill(Part& part, Record record, unsigned flags) const {
  auto make = [&] {
    if (CUresult result = cu_.EventCreate(&part.event, flags)) return result;
    stamp(part);
    CUresult result = record(part.event);
    if (result) destroy(part);
    return result;
  };
  return part.context ? part.context->run(make) : make();
}

Event Events::pack(std::span<const Part> parts) const try {
  return reinterpret_cast<Event>(new Parts(parts.begin(), parts.end()));
} catch (const std::bad_alloc&) {
  for (const Part& part : parts) destroy(part);
  throw;
}

Event Events::adopt(CUevent event) const {
  Part part{event, nullptr};
  stamp(part);
  return pack({&part, 1});
}

auto Events::record_part(Stream stream, unsigned flags) -> Part {
  auto record = [&](CUevent event) {
    PushedContext pushed = contexts_.for_stream(stream);
    return cu_.EventRecord(event, as_stream(stream));
  };
  // A stream is most likely of its caller's context, and a capturing one must not be asked.
  Part part{nullptr, contexts_.as_separate(contexts_.of_caller())};
  CUresult result = fill(part, record, flags);
  if (result == CUDA_ERROR_INVALID_HANDLE) {  // it is of another, such as a peer's
    CUcontext context = nullptr;
    cu_.StreamGetCtx.or_throw(as_stream(stream), &context);
    part.context = contexts_.as_separate(context);
    PushedContext pushed(cu_, context);
    result = pushed.result ? pushed.result : fill(part, record, flags);
  }
  check_call(result, "cuEventRecord");
  return part;
}

Event Events::record(Stream stream, unsigned flags) {
  Part part = record_part(stream, flags);
  return pack({&part, 1});
}

void Events::record_again(Event event, Stream stream) {
  Parts& parts = parts_of(event);
  if (parts.size() > 1 || parts[0].context || is_gone(parts[0])) {
    Part fresh = record_part(stream);
    for (const Part& part : parts) destroy(part);
    parts.assign(1, fresh);
    return;
  }
  CUevent own = parts[0].event;
  CUresult result = (contexts_.for_stream(stream), cu_.EventRecord(own, as_stream(stream)));
  if (result == CUDA_ERROR_INVALID_HANDLE) {  // a stream of the event's context stands in
    Part work = record_part(stream);
    CUstream relay = nullptr;
    result = cu_.StreamCreate(&relay, CU_STREAM_NON_BLOCKING);
    if (!result) result = cu_.StreamWaitEvent(relay, work.event, 0);
    if (!result) result = cu_.EventRecord(own, relay);
    if (relay) cu_.StreamDestroy(relay);
    destroy(work);
  }
  check_call(result, "cuEventRecord");
}

Event Events::record_device(int device) {
  std::vector<SeparatePtr> separate = contexts_.separate();
  std::erase_if(separate, [&](const SeparatePtr& context) { return context->device != device; });
  Parts parts;
  if (!separate.empty()) parts.reserve(separate.size() + 1);

  Part first;
  CUcontext primary = contexts_.primary(device);
  CUresult result = fill(first, [&](CUevent event) { return cu_.CtxRecordEvent(primary, event); });
  if (!result && separate.empty()) return pack({&first, 1});
  if (!result) parts.push_back(first);
  for (const SeparatePtr& context : separate) {
    if (result) break;
    Part part{nullptr, context};
    result = fill(part, [&](CUevent event) { return cu_.CtxRecordEvent(context->handle, event); });
    if (!result) parts.push_back(part);
    if (SeparateContext::means_gone(result)) result = CUDA_SUCCESS;
  }
  if (!result) return pack(parts);
  for (const Part& part : parts) destroy(part);
  if (result != CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) check_call(result, "cuCtxRecordEvent");
  return 0;
}

CUresult Events::query(const Part& part) const {
  if (!part.context) return is_gone(part) ? CUDA_SUCCESS : cu_.EventQuery(part.event);
  CUresult result = part.context->run([&] { return cu_.EventQuery(part.event); });
  return SeparateContext::means_gone(result) ? CUDA_SUCCESS : result;
}

bool Events::has_finished(Event event) const {
  CUresult result = CUDA_SUCCESS;
  for (const Part& part : parts_of(event)) result = result ? result : query(part);
  if (result == CUDA_ERROR_NOT_READY) return false;
  check_call(result, "cuEventQuery");
  return true;
}

double Events::seconds_between(Event start, Event end) const {
  const Part &first = parts_of(start)[0], &last = parts_of(end)[0];
  auto held = hold(first);
  float milliseconds = 0;
  check_call(is_gone(first) || is_gone(last) ? CUDA_ERROR_CONTEXT_IS_DESTROYED
                                             : cu_.EventElapsedTime(&milliseconds, first.event, last.event),
             "cuEventElapsedTime");
  return milliseconds / 1e3;
}

void Events::wait_on_host(Event event) const {
  constexpr std::chrono::microseconds kPause(20);
  for (const Part& part : parts_of(event)) {
    if (!part.context) {
      if (!is_gone(part)) cu_.EventSynchronize.or_throw(part.event);
      continue;
    }
    // The context must not be destroyed under a call, so this waits in short ones.
    CUresult result;
    while ((result = query(part)) == CUDA_ERROR_NOT_READY) std::this_thread::sleep_for(kPause);
    check_call(result, "cuEventQuery");
  }
}

void Events::wait_on_stream(Stream stream, Event event) const {
  PushedContext pushed = contexts_.for_stream(stream);
  for (const Part& part : parts_of(event)) {
    auto held = hold(part);
    if (is_gone(part)) continue;
    CUresult result = cu_.StreamWaitEvent(as_stream(stream), part.event, 0);
    if (result && !is_gone(part)) check_call(result, "cuStreamWaitEvent");
  }
}

void Events::destroy(const Part& part) const noexcept {
  auto held = hold(part);
  if (!is_gone(part)) cu_.EventDestroy(part.event);
}

void Events::destroy(Event event) const noexcept {
  for (const Part& part : parts_of(event)) destroy(part);
  delete &parts_of(event);
}

}  // namespace vrampool::core
