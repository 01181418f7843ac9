// libcuda, opened at run time so that vrampool installs and imports on a machine without it.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <string>

#include "base/error.hpp"

namespace vrampool::core {

// While this thread is in one, its calls pass the watch by: the pool's own, and any that a profiler or UCX
// makes in answer.
class OwnCall {
 public:
  OwnCall() { ++depth_; }
  OwnCall(const OwnCall&) = delete;
  ~OwnCall() { --depth_; }
  static bool is_under_way() { return depth_ > 0; }

 private:
  // Not inline, or another library would have a second one.
  static constinit thread_local int depth_;
};

[[noreturn, gnu::cold]] inline void fail_call(CUresult result, const char* call);

inline void check_call(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) [[unlikely]]
    fail_call(result, call);
}

template <class Function>
struct Unwatched;

template <class... Arguments>
struct Unwatched<CUresult (*)(Arguments...)> {
  CUresult (*function)(Arguments...);
  const char* name;
  CUresult operator()(Arguments... arguments) const { return OwnCall(), function(arguments...); }
  void or_throw(Arguments... arguments) const { check_call((*this)(arguments...), name); }
};

// Each function is asked for by name and CUDA version, so its signature does not depend on the header's.
class CudaLibrary {
  static constexpr int kOldestDriver = 12050;  // the first with cuCtxRecordEvent

  [[noreturn]] static void unavailable(const std::string& cause) {
    throw Error(VRAMPOOL_DRIVER_ERROR,
                "no usable GPU: " + cause + ". Set VRAMPOOL_BACKEND=simulated to run without one");
  }

  static PFN_cuGetProcAddress_v12000 open() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) unavailable(std::string("the CUDA driver could not be loaded (") + dlerror() + ")");
    int version = 0;
    auto get_version = reinterpret_cast<PFN_cuDriverGetVersion_v2020>(dlsym(library, "cuDriverGetVersion"));
    if (!get_version || get_version(&version) != CUDA_SUCCESS) unavailable("libcuda.so.1 gives no version");
    if (version < kOldestDriver)
      unavailable("the driver supports CUDA " + std::to_string(version / 1000) + "." +
                  std::to_string(version % 1000 / 10) + ", and vrampool needs 12.5 or later");
    return reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  }

  void* find(const char* name, int version) const {
    void* function = nullptr;
    if (GetProcAddress(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr) || !function)
      unavailable(std::string("the CUDA driver lacks ") + name);
    return function;
  }

  CudaLibrary() = default;

 public:
  static void check_presence() { open(); }
  static const CudaLibrary& instance() {
    static const auto* library = new CudaLibrary;
    return *library;
  }

  const PFN_cuGetProcAddress_v12000 GetProcAddress = open();

  void initialise() const {
    if (CUresult result = Init(0)) unavailable("cuInit failed with " + describe(result));
  }

  std::string describe(CUresult result) const {
    const char *name = "an unknown error", *meaning = "no description";
    if (GetErrorName(result, &name) || GetErrorString(result, &meaning))
      return "error " + std::to_string(result);
    return std::string(name) + " (" + meaning + ")";
  }

  // In the current context.
  bool blocking_stream_is_capturing() const {
    CUstreamCaptureStatus status{};
    return StreamIsCapturing(CU_STREAM_LEGACY, &status) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }

#define VRAMPOOL_FIND(name, version) reinterpret_cast<PFN_cu##name##_v##version>(find("cu" #name, version))
#define VRAMPOOL_CUDA(name, version) \
  const Unwatched<PFN_cu##name##_v##version> name { VRAMPOOL_FIND(name, version), "cu" #name }

  // Every allocation makes these, and they have no hooks.
  const PFN_cuCtxGetCurrent_v4000 CtxGetCurrent = VRAMPOOL_FIND(CtxGetCurrent, 4000);
  const PFN_cuStreamGetId_v12000 StreamGetId = VRAMPOOL_FIND(StreamGetId, 12000);
  const PFN_cuStreamIsCapturing_v10000 StreamIsCapturing = VRAMPOOL_FIND(StreamIsCapturing, 10000);

  VRAMPOOL_CUDA(Init, 2000);
  VRAMPOOL_CUDA(DriverGetVersion, 2020);
  VRAMPOOL_CUDA(GetErrorName, 6000);
  VRAMPOOL_CUDA(GetErrorString, 6000);
  VRAMPOOL_CUDA(DeviceGetCount, 2000);
  VRAMPOOL_CUDA(DeviceGetAttribute, 2000);
  VRAMPOOL_CUDA(DeviceCanAccessPeer, 4000);
  VRAMPOOL_CUDA(DeviceTotalMem, 3020);
  VRAMPOOL_CUDA(DeviceGetUuid, 11040);
  VRAMPOOL_CUDA(DevicePrimaryCtxRetain, 7000);
  VRAMPOOL_CUDA(DevicePrimaryCtxRelease, 11000);
  VRAMPOOL_CUDA(DevicePrimaryCtxGetState, 7000);
  VRAMPOOL_CUDA(CtxSetCurrent, 4000);
  VRAMPOOL_CUDA(CtxGetDevice, 2000);
  VRAMPOOL_CUDA(CtxGetFlags, 7000);
  VRAMPOOL_CUDA(CtxSetFlags, 12010);
  VRAMPOOL_CUDA(CtxGetId, 12000);
  VRAMPOOL_CUDA(CtxFromGreenCtx, 12040);
  VRAMPOOL_CUDA(CtxGetApiVersion, 3020);
  VRAMPOOL_CUDA(CtxPushCurrent, 4000);
  VRAMPOOL_CUDA(CtxPopCurrent, 4000);
  VRAMPOOL_CUDA(CtxRecordEvent, 12050);
  VRAMPOOL_CUDA(ThreadExchangeStreamCaptureMode, 10010);
  VRAMPOOL_CUDA(MemGetInfo, 3020);
  VRAMPOOL_CUDA(MemGetAllocationGranularity, 10020);
  VRAMPOOL_CUDA(MemAddressReserve, 10020);
  VRAMPOOL_CUDA(MemAddressFree, 10020);
  VRAMPOOL_CUDA(MemCreate, 10020);
  VRAMPOOL_CUDA(MemRelease, 10020);
  VRAMPOOL_CUDA(MemMap, 10020);
  VRAMPOOL_CUDA(MemSetAccess, 10020);
  VRAMPOOL_CUDA(MemUnmap, 10020);
  VRAMPOOL_CUDA(MemRetainAllocationHandle, 11000);
  VRAMPOOL_CUDA(MemExportToShareableHandle, 10020);
  VRAMPOOL_CUDA(MemImportFromShareableHandle, 10020);
  VRAMPOOL_CUDA(IpcGetMemHandle, 4010);
  VRAMPOOL_CUDA(IpcOpenMemHandle, 11000);
  VRAMPOOL_CUDA(IpcCloseMemHandle, 4010);
  VRAMPOOL_CUDA(IpcGetEventHandle, 4010);
  VRAMPOOL_CUDA(IpcOpenEventHandle, 4010);
  VRAMPOOL_CUDA(MemAlloc, 3020);
  VRAMPOOL_CUDA(MemFree, 3020);
  VRAMPOOL_CUDA(MemAllocManaged, 6000);
  VRAMPOOL_CUDA(MemHostAlloc, 2020);
  VRAMPOOL_CUDA(MemFreeHost, 2000);
  VRAMPOOL_CUDA(MemHostRegister, 6050);
  VRAMPOOL_CUDA(MemHostUnregister, 4000);
  VRAMPOOL_CUDA(MemPrefetchAsync, 12020);
  VRAMPOOL_CUDA(MemAdvise, 12020);
  VRAMPOOL_CUDA(PointerGetAttributes, 7000);
  VRAMPOOL_CUDA(DeviceGetDefaultMemPool, 11020);
  VRAMPOOL_CUDA(DeviceGetMemPool, 11020);
  VRAMPOOL_CUDA(MemcpyAsync, 4000);
  VRAMPOOL_CUDA(MemcpyPeerAsync, 4000);
  VRAMPOOL_CUDA(MemsetD8Async, 3020);
  VRAMPOOL_CUDA(StreamCreate, 2000);
  VRAMPOOL_CUDA(StreamDestroy, 4000);
  VRAMPOOL_CUDA(StreamSynchronize, 2000);
  VRAMPOOL_CUDA(StreamQuery, 2000);
  VRAMPOOL_CUDA(StreamGetCtx, 9020);
  VRAMPOOL_CUDA(StreamGetGreenCtx, 12040);
  VRAMPOOL_CUDA(StreamGetCaptureInfo, 12030);
  VRAMPOOL_CUDA(StreamWaitEvent, 3020);
  VRAMPOOL_CUDA(EventCreate, 2000);
  VRAMPOOL_CUDA(EventRecord, 2000);
  VRAMPOOL_CUDA(EventQuery, 2000);
  VRAMPOOL_CUDA(EventSynchronize, 2000);
  VRAMPOOL_CUDA(EventElapsedTime, 2000);
  VRAMPOOL_CUDA(EventDestroy, 4000);
  VRAMPOOL_CUDA(UserObjectCreate, 11030);
  VRAMPOOL_CUDA(UserObjectRelease, 11030);
  VRAMPOOL_CUDA(GraphRetainUserObject, 11030);
  VRAMPOOL_CUDA(FuncGetParamInfo, 12040);
  VRAMPOOL_CUDA(KernelGetParamInfo, 12040);
  VRAMPOOL_CUDA(GraphGetNodes, 10000);
  VRAMPOOL_CUDA(GraphGetEdges, 12030);
  VRAMPOOL_CUDA(GraphDestroy, 10000);
  VRAMPOOL_CUDA(GraphExecGetFlags, 12000);
  VRAMPOOL_CUDA(GraphClone, 10000);
  VRAMPOOL_CUDA(GraphNodeFindInClone, 10000);
  VRAMPOOL_CUDA(GraphDestroyNode, 10000);
  VRAMPOOL_CUDA(GraphKernelNodeSetParams, 12000);
  VRAMPOOL_CUDA(GraphMemcpyNodeSetParams, 10000);
  VRAMPOOL_CUDA(GraphMemsetNodeSetParams, 10000);
  VRAMPOOL_CUDA(GraphInstantiateWithFlags, 11040);
  VRAMPOOL_CUDA(GraphUpload, 11010);
  VRAMPOOL_CUDA(GraphLaunch, 10000);
  VRAMPOOL_CUDA(GraphExecDestroy, 10000);
  VRAMPOOL_CUDA(GraphKernelNodeGetAttribute, 11000);
  VRAMPOOL_CUDA(GraphNodeGetType, 10000);
  VRAMPOOL_CUDA(GraphKernelNodeGetParams, 12000);
  VRAMPOOL_CUDA(GraphMemcpyNodeGetParams, 10000);
  VRAMPOOL_CUDA(GraphMemsetNodeGetParams, 10000);
  VRAMPOOL_CUDA(GraphBatchMemOpNodeGetParams, 11070);
  VRAMPOOL_CUDA(GraphChildGraphNodeGetGraph, 10000);

#undef VRAMPOOL_CUDA
#undef VRAMPOOL_FIND
};

inline void fail_call(CUresult result, const char* call) {
  throw Error(result == CUDA_ERROR_OUT_OF_MEMORY ? VRAMPOOL_OUT_OF_MEMORY : VRAMPOOL_DRIVER_ERROR,
              std::string(call) + " failed with " + CudaLibrary::instance().describe(result));
}

}  // namespace vrampool::core
