#include "driver/cuda/contexts.hpp"

#include <algorithm>
#include <utility>

namespace vrampool::core {
namespace {

// The context that this thread's outermost DeviceScope has covered up, if that is not a primary one.
struct Caller {
  int open_scopes = 0;
  CUcontext context = nullptr;
  uint32_t number = 0;
  int device = 0;
  bool starts_none = false;
};
thread_local Caller caller;

constexpr int kNothingEntered = -1;

}  // namespace

CUcontext Contexts::primary(int device) {
  CUcontext context = primaries_[device];
  if (context) return context;
  cu_.DevicePrimaryCtxRetain.or_throw(&context, device);
  primaries_[device] = context;
  std::lock_guard lock(mutex_);
  if (!has_seen_others_ && !only_context_) only_context_ = context;
  return context;
}

bool Contexts::primary_is_active(int device) const {
  unsigned flags = 0;
  int active = 0;
  cu_.DevicePrimaryCtxGetState.or_throw(device, &flags, &active);
  return active;
}

bool Contexts::is_in_use(int device) {
  return primary_is_active(device) || std::ranges::count(separate(), device, &SeparateContext::device) > 0;
}

bool Contexts::is_alone(int device) const {
  for (int other = 0; other < static_cast<int>(primaries_.size()); ++other)
    if (other != device && primary_is_active(other)) return false;
  return !has_seen_others_;
}

CUcontext Contexts::let_go(int device) {
  CUcontext context = primaries_.at(device).exchange(nullptr);
  if (context) cu_.DevicePrimaryCtxRelease(device);
  return context;
}

void Contexts::note_end(int device) {
  ++lives_.at(device);
  only_context_ = nullptr;
}

void Contexts::without_context(const std::function<void()>& action) {
  CUcontext current = nullptr, popped = nullptr;
  cu_.CtxGetCurrent(&current);
  Finally restore{[&] {
    caller.starts_none = false;
    if (popped) cu_.CtxPushCurrent(popped);
  }};
  // The driver fails most calls of a thread whose context has ended.
  unsigned version = 0;
  if (current && SeparateContext::means_gone(cu_.CtxGetApiVersion(current, &version)))
    cu_.CtxPopCurrent(&popped);
  caller.starts_none = true;
  action();
}

int Contexts::enter(int device) {
  if (caller.starts_none && !primary_is_active(device)) [[unlikely]]
    return kNothingEntered;
  CUcontext context = primary(device), current = nullptr;
  cu_.CtxGetCurrent(&current);
  if (caller.open_scopes == 0) {
    Known known = current ? notice(current) : Known{};
    caller = {0, known.number ? current : nullptr, known.number, known.device, caller.starts_none};
  }
  // Programs count on their first allocation leaving a context current, as cudaMalloc does.
  if (device == 0 && !current) cu_.CtxSetCurrent(context);
  cu_.CtxPushCurrent.or_throw(context);
  ++caller.open_scopes;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  cu_.ThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

void Contexts::leave(int token) noexcept {
  if (token == kNothingEntered) return;
  auto mode = static_cast<CUstreamCaptureMode>(token);
  cu_.ThreadExchangeStreamCaptureMode(&mode);
  CUcontext context = nullptr;
  cu_.CtxPopCurrent(&context);
  --caller.open_scopes;
}

uint32_t Contexts::notice_caller(CUcontext current) {
  if (has_seen_others_.load(std::memory_order_relaxed) && caller.open_scopes > 0) return caller.number;
  return !current || is_primary(current) ? 0 : notice(current).number;
}

void Contexts::notice_stream(CUstream stream, uint64_t id) {
  if (CUcontext context = context_of(stream)) notice(context);
  seen_streams_[id % kSeenStreams].store(id, std::memory_order_release);
}

// Null for a green context's stream, where the driver is too old to say.
CUcontext Contexts::context_of(CUstream stream) {
  CUcontext context = nullptr;
  CUresult result = cu_.StreamGetCtx(stream, &context);
  if (result == CUDA_ERROR_INVALID_CONTEXT) {  // this thread has none, and any will do
    auto retained = std::ranges::find_if(primaries_, [](const auto& primary) { return primary != nullptr; });
    PushedContext pushed(cu_, retained == primaries_.end() ? primary(0) : retained->load());
    result = cu_.StreamGetCtx(stream, &context);
  }
  if (result == CUDA_ERROR_NOT_SUPPORTED) return nullptr;
  check_call(result, "cuStreamGetCtx");
  return context;
}

CUcontext Contexts::of_caller() const {
  CUdevice device = 0;
  return caller.open_scopes > 0 && caller.context && cu_.CtxGetDevice(&device) == CUDA_SUCCESS &&
                 device == caller.device
             ? caller.context
             : nullptr;
}

std::vector<SeparatePtr> Contexts::separate() {
  if (!has_seen_others_) return {};
  std::lock_guard lock(mutex_);
  std::erase_if(separate_, [](const SeparatePtr& context) { return !context->is_alive(); });
  return separate_;
}

bool Contexts::is_primary(CUcontext context) const {
  return std::ranges::any_of(primaries_, [&](const auto& primary) { return primary == context; });
}

auto Contexts::notice(CUcontext context) -> Known {
  unsigned long long id = 0;
  // One that is destroyed can still be current, but it takes no more work.
  if (is_primary(context) || cu_.CtxGetId(context, &id) != CUDA_SUCCESS) return {};
  std::lock_guard lock(mutex_);
  if (auto known = known_.find({context, id}); known != known_.end()) return known->second;
  return examine(context, id);
}

auto Contexts::examine(CUcontext context, uint64_t id) -> Known {
  PushedContext pushed(cu_, context);
  CUdevice device = 0;
  if (pushed.result || cu_.CtxGetDevice(&device)) return {};
  if (primary_is_active(device) && primary(device) == context) return {};

  Known known{static_cast<uint32_t>(known_.size() + 1), device, {}};
  if (!is_green()) {
    // Only the watch can tell when it ends, after which any call on it would crash.
    if (!watch_obstacle_.empty())
      throw Error(
          VRAMPOOL_DRIVER_ERROR,
          "the pool can't serve a context of the program's own without the watch: " + watch_obstacle_);
    separate();  // lets go of those that are gone
    known.separate =
        separate_.emplace_back(std::make_shared<SeparateContext>(cu_, context, known.number, device));
  }
  has_seen_others_ = true;
  only_context_ = nullptr;
  return known_[{context, id}] = known;
}

// Only the legacy stream can tell, and during a blocking capture it must not be used.
bool Contexts::is_green() const {
  CUgreenCtx green = nullptr;
  return !cu_.blocking_stream_is_capturing() && cu_.StreamGetGreenCtx(nullptr, &green) == CUDA_SUCCESS &&
         green;
}

}  // namespace vrampool::core
