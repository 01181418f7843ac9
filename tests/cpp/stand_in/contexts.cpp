// Primary contexts and a program's own, and each thread's stack of them.
#include "machine.hpp"

namespace stand_in {
namespace {

constexpr size_t kContextCost = 32 * kMiB;

// With no destructor, since calls still come while a thread exits.
thread_local Context* stack[32];
thread_local size_t depth = 0;

// The driver keeps a destroyed context's handle only while it is current to some thread.
Context& context_of(CUcontext handle) {
  require(handle, CUDA_ERROR_INVALID_CONTEXT);
  auto& context = *reinterpret_cast<Context*>(handle);
  if (!context.id && !context.is_primary && !context.times_current) misuse("a call on a dead context");
  return context;
}

void push(Context& context) {
  if (depth == std::size(stack)) misuse("contexts are pushed and never popped");
  ++context.times_current;
  stack[depth++] = &context;
}

Context* pop() {
  --stack[--depth]->times_current;
  return stack[depth];
}

void start(Context& context) {
  context.costs = {machine->memory.create_page(context.device, kContextCost)};
  context.id = static_cast<int>(++machine->serial);
  context.legacy = {++machine->serial, &context};
}

// Mapped pages and stream-ordered allocations belong to no context, and stay.
void end(Context& context) {
  if (!context.id) return;
  finish(context);
  for (auto& [handle, stream] : machine->streams)
    if (stream.context == &context) std::erase(machine->captures, stream.capture);
  for (const auto& [address, allocation] : std::map(machine->allocations))
    if (allocation.context == &context) release(address);
  for (auto& [handle, module] : machine->modules)
    if (module.context == &context) context.costs.push_back(module.cost);
  for (core::PageHandle cost : context.costs) machine->memory.release_page(cost);
  auto is_its_own = [&](const auto& object) { return object.context == &context; };
  machine->streams.remove_if(is_its_own);
  machine->events.remove_if(is_its_own);
  machine->modules.remove_if(is_its_own);
  context.per_thread.clear();
  context.local_bytes = 0;
  context.id = 0;
}

}  // namespace

Context& live_context(CUcontext handle) {
  Context& context = context_of(handle || depth == 0 ? handle : handle_of(stack[depth - 1]));
  require(context.id, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return context;
}

Context& current_context() { return live_context(nullptr); }

}  // namespace stand_in

using namespace stand_in;

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return call([&] {
    Context& primary = *device_at(device).primary;
    require(handle);
    if (!primary.id) start(primary);
    ++primary.retained;
    *handle = handle_of(&primary);
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return call([&] {
    Context& primary = *device_at(device).primary;
    require(primary.retained > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--primary.retained == 0) end(primary);
  });
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return cuDevicePrimaryCtxRelease_v2(device); }

// Those who retained it must still release it.
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  return call([&] { end(*device_at(device).primary); });
}
CUresult cuDevicePrimaryCtxReset(CUdevice device) { return cuDevicePrimaryCtxReset_v2(device); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call([&] {
    output(active) = device_at(device).primary->id != 0;
    output(flags) = 0;
  });
}

CUresult cuCtxCreate_v2(CUcontext* handle, unsigned, CUdevice device) {
  return call([&] {
    require(handle);
    Context& context = machine->contexts.emplace_back(Context{device_at(device).primary->device});
    start(context);
    push(context);
    *handle = handle_of(&context);
  });
}
CUresult cuCtxCreate_v4(CUcontext* handle, CUctxCreateParams*, unsigned flags, CUdevice device) {
  return cuCtxCreate_v2(handle, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext handle) {
  return call([&] {
    require(handle);
    Context& context = live_context(handle);
    require(!context.is_primary, CUDA_ERROR_INVALID_CONTEXT);
    end(context);
    if (depth > 0 && stack[depth - 1] == &context) pop();
  });
}

CUresult cuCtxDetach(CUcontext handle) { return cuCtxDestroy_v2(handle); }

CUresult cuCtxFromGreenCtx(CUcontext*, CUgreenCtx) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxPushCurrent_v2(CUcontext handle) {
  return call([&] {
    require(handle);
    push(context_of(handle));
  });
}

CUresult cuCtxPopCurrent_v2(CUcontext* handle) {
  return call([&] {
    require(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    Context* popped = pop();
    if (handle) *handle = handle_of(popped);
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return call([&] {
    Context* context = handle ? &context_of(handle) : nullptr;
    if (depth > 0) pop();
    if (context) push(*context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return call([&] { output(handle) = depth > 0 ? handle_of(stack[depth - 1]) : nullptr; });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext handle) {
  return call([&] { output(device) = live_context(handle).device; });
}
CUresult cuCtxGetDevice(CUdevice* device) { return cuCtxGetDevice_v2(device, nullptr); }

CUresult cuCtxGetId(CUcontext handle, unsigned long long* id) {
  return call([&] { output(id) = live_context(handle).id; });
}

CUresult cuCtxGetFlags(unsigned* flags) {
  return call([&] { output(flags) = current_context().flags; });
}

CUresult cuCtxSetFlags(unsigned flags) {
  return call([&] { current_context().flags = flags; });
}

CUresult cuCtxGetApiVersion(CUcontext handle, unsigned* version) {
  return call([&] {
    live_context(handle);
    output(version) = 3020;
  });
}

CUresult cuCtxSynchronize_v2(CUcontext handle) {
  return call([&] {
    Context& context = live_context(handle);
    forbid_while_capturing([&](const Stream& stream) { return stream.context == &context; });
    finish(context);
    trim_pools_to_thresholds();
  });
}
CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }
