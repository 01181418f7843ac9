// The wait that cuMemFree makes, which programs count on.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

struct Waited {
  CUresult result;
  bool is_for_all_work;  // that the process had queued
};

// For the work queued so far in this context.
inline Waited wait_as_a_free_would(CUcontext context, int device) {
  Contexts& contexts = contexts_of(process.driver());
  if (!contexts.as_separate(context)) context = contexts.primary(device);  // which covers the green ones
  PushedContext pushed(cu(), context);
  if (pushed.result) return {pushed.result, false};
  CUevent event = nullptr;
  CUresult result = CUDA_SUCCESS;
  bool is_allowed = process.captures().unless_open([&] {
    if (!(result = cu().EventCreate(&event, CU_EVENT_DISABLE_TIMING)))
      result = cu().CtxRecordEvent(context, event);
  });
  if (is_allowed && !result) result = cu().EventSynchronize(event);
  if (event) cu().EventDestroy(event);
  if (is_allowed) return {result, !result && contexts.is_alone(device)};

  // Only the driver can wait beside a capture, or say that it forbids this. So it frees something of its own.
  CUdeviceptr decoy = 0;
  if (!(result = cu().MemAlloc(&decoy, 1))) result = cu().MemFree(decoy);
  if (void* on_host = nullptr;
      result == CUDA_ERROR_OUT_OF_MEMORY && !(result = cu().MemHostAlloc(&on_host, 1, 0)))
    result = cu().MemFreeHost(on_host);
  return {result, false};
}

}  // namespace vrampool::core::watch
