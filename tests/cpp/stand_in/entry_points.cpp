// cuGetProcAddress. The library is linked with -Bsymbolic, so it gives the calls' own addresses whatever has
// been done to the symbol table, as the real one does.
#include <cstring>

#include "machine.hpp"

namespace stand_in {
namespace {

struct EntryPoint {
  const char* name;
  int since;
  void *legacy, *per_thread;
};

#define CALL(name, since, symbol) \
  {#name, since, reinterpret_cast<void*>(symbol), reinterpret_cast<void*>(symbol)}
#define WITH_PER_THREAD(name, since, symbol) \
  {#name, since, reinterpret_cast<void*>(symbol), reinterpret_cast<void*>(symbol##_ptsz)}

// A call's later versions come later.
const EntryPoint kEntryPoints[] = {
    CALL(cuCtxCreate, 3020, cuCtxCreate_v2),
    CALL(cuCtxCreate, 12050, cuCtxCreate_v4),
    CALL(cuCtxDestroy, 4000, cuCtxDestroy_v2),
    CALL(cuCtxGetApiVersion, 3020, cuCtxGetApiVersion),
    CALL(cuCtxGetCurrent, 4000, cuCtxGetCurrent),
    CALL(cuCtxGetDevice, 2000, cuCtxGetDevice),
    CALL(cuCtxGetDevice, 13000, cuCtxGetDevice_v2),
    CALL(cuCtxGetFlags, 7000, cuCtxGetFlags),
    CALL(cuCtxGetId, 12000, cuCtxGetId),
    CALL(cuCtxPopCurrent, 4000, cuCtxPopCurrent_v2),
    CALL(cuCtxPushCurrent, 4000, cuCtxPushCurrent_v2),
    CALL(cuCtxRecordEvent, 12050, cuCtxRecordEvent),
    CALL(cuCtxSetCurrent, 4000, cuCtxSetCurrent),
    CALL(cuCtxSetFlags, 12010, cuCtxSetFlags),
    CALL(cuCtxSynchronize, 2000, cuCtxSynchronize),
    CALL(cuCtxSynchronize, 13000, cuCtxSynchronize_v2),
    CALL(cuDeviceCanAccessPeer, 4000, cuDeviceCanAccessPeer),
    CALL(cuDeviceGet, 2000, cuDeviceGet),
    CALL(cuDeviceGetAttribute, 2000, cuDeviceGetAttribute),
    CALL(cuDeviceGetCount, 2000, cuDeviceGetCount),
    CALL(cuDeviceGetDefaultMemPool, 11020, cuDeviceGetDefaultMemPool),
    CALL(cuDeviceGetMemPool, 11020, cuDeviceGetMemPool),
    CALL(cuDeviceGetName, 2000, cuDeviceGetName),
    CALL(cuDeviceGetUuid, 11040, cuDeviceGetUuid_v2),
    CALL(cuDevicePrimaryCtxGetState, 7000, cuDevicePrimaryCtxGetState),
    CALL(cuDevicePrimaryCtxRelease, 7000, cuDevicePrimaryCtxRelease),
    CALL(cuDevicePrimaryCtxRelease, 11000, cuDevicePrimaryCtxRelease_v2),
    CALL(cuDevicePrimaryCtxReset, 7000, cuDevicePrimaryCtxReset),
    CALL(cuDevicePrimaryCtxReset, 11000, cuDevicePrimaryCtxReset_v2),
    CALL(cuDevicePrimaryCtxRetain, 7000, cuDevicePrimaryCtxRetain),
    CALL(cuDeviceSetMemPool, 11020, cuDeviceSetMemPool),
    CALL(cuDeviceTotalMem, 3020, cuDeviceTotalMem_v2),
    CALL(cuDriverGetVersion, 2020, cuDriverGetVersion),
    CALL(cuEventCreate, 2000, cuEventCreate),
    CALL(cuEventDestroy, 4000, cuEventDestroy_v2),
    CALL(cuEventQuery, 2000, cuEventQuery),
    WITH_PER_THREAD(cuEventRecord, 2000, cuEventRecord),
    CALL(cuEventSynchronize, 2000, cuEventSynchronize),
    CALL(cuGetErrorName, 6000, cuGetErrorName),
    CALL(cuGetErrorString, 6000, cuGetErrorString),
    CALL(cuGetProcAddress, 11030, cuGetProcAddress),
    CALL(cuGetProcAddress, 12000, cuGetProcAddress_v2),
    CALL(cuGraphCreate, 10000, cuGraphCreate),
    CALL(cuGraphDestroy, 10000, cuGraphDestroy),
    CALL(cuGraphExecDestroy, 10000, cuGraphExecDestroy),
    CALL(cuGraphInstantiateWithFlags, 11040, cuGraphInstantiateWithFlags),
    WITH_PER_THREAD(cuGraphLaunch, 10000, cuGraphLaunch),
    CALL(cuGraphRetainUserObject, 11030, cuGraphRetainUserObject),
    CALL(cuInit, 2000, cuInit),
    CALL(cuIpcCloseMemHandle, 4010, cuIpcCloseMemHandle),
    CALL(cuIpcGetEventHandle, 4010, cuIpcGetEventHandle),
    CALL(cuIpcGetMemHandle, 4010, cuIpcGetMemHandle),
    CALL(cuIpcOpenEventHandle, 4010, cuIpcOpenEventHandle),
    CALL(cuIpcOpenMemHandle, 4010, cuIpcOpenMemHandle),
    CALL(cuIpcOpenMemHandle, 11000, cuIpcOpenMemHandle_v2),
    WITH_PER_THREAD(cuLaunchKernel, 4000, cuLaunchKernel),
    CALL(cuMemAddressFree, 10020, cuMemAddressFree),
    CALL(cuMemAddressReserve, 10020, cuMemAddressReserve),
    CALL(cuMemAdvise, 12020, cuMemAdvise_v2),
    WITH_PER_THREAD(cuMemAllocAsync, 11020, cuMemAllocAsync),
    WITH_PER_THREAD(cuMemAllocFromPoolAsync, 11020, cuMemAllocFromPoolAsync),
    CALL(cuMemAllocHost, 3020, cuMemAllocHost_v2),
    CALL(cuMemAllocManaged, 6000, cuMemAllocManaged),
    CALL(cuMemAllocPitch, 3020, cuMemAllocPitch_v2),
    CALL(cuMemAlloc, 3020, cuMemAlloc_v2),
    CALL(cuMemCreate, 10020, cuMemCreate),
    CALL(cuMemExportToShareableHandle, 10020, cuMemExportToShareableHandle),
    WITH_PER_THREAD(cuMemFreeAsync, 11020, cuMemFreeAsync),
    CALL(cuMemFreeHost, 2000, cuMemFreeHost),
    CALL(cuMemFree, 3020, cuMemFree_v2),
    CALL(cuMemGetAddressRange, 3020, cuMemGetAddressRange_v2),
    CALL(cuMemGetAllocationGranularity, 10020, cuMemGetAllocationGranularity),
    CALL(cuMemGetAllocationPropertiesFromHandle, 10020, cuMemGetAllocationPropertiesFromHandle),
    CALL(cuMemGetInfo, 3020, cuMemGetInfo_v2),
    CALL(cuMemHostAlloc, 2020, cuMemHostAlloc),
    CALL(cuMemHostRegister, 6050, cuMemHostRegister_v2),
    CALL(cuMemHostUnregister, 4000, cuMemHostUnregister),
    CALL(cuMemImportFromShareableHandle, 10020, cuMemImportFromShareableHandle),
    CALL(cuMemMap, 10020, cuMemMap),
    CALL(cuMemPoolCreate, 11020, cuMemPoolCreate),
    CALL(cuMemPoolDestroy, 11020, cuMemPoolDestroy),
    CALL(cuMemPoolGetAttribute, 11020, cuMemPoolGetAttribute),
    CALL(cuMemPoolSetAttribute, 11020, cuMemPoolSetAttribute),
    CALL(cuMemPoolTrimTo, 11020, cuMemPoolTrimTo),
    CALL(cuMemPrefetchAsync, 12020, cuMemPrefetchAsync_v2),
    CALL(cuMemRelease, 10020, cuMemRelease),
    CALL(cuMemRetainAllocationHandle, 11000, cuMemRetainAllocationHandle),
    CALL(cuMemSetAccess, 10020, cuMemSetAccess),
    CALL(cuMemUnmap, 10020, cuMemUnmap),
    WITH_PER_THREAD(cuMemcpyAsync, 4000, cuMemcpyAsync),
    CALL(cuMemcpyPeerAsync, 4000, cuMemcpyPeerAsync),
    WITH_PER_THREAD(cuMemsetD8Async, 3020, cuMemsetD8Async),
    CALL(cuModuleGetFunction, 2000, cuModuleGetFunction),
    CALL(cuModuleLoadData, 2000, cuModuleLoadData),
    CALL(cuModuleUnload, 2000, cuModuleUnload),
    CALL(cuPointerGetAttribute, 4000, cuPointerGetAttribute),
    CALL(cuPointerGetAttributes, 7000, cuPointerGetAttributes),
    WITH_PER_THREAD(cuStreamBeginCaptureToGraph, 12030, cuStreamBeginCaptureToGraph),
    WITH_PER_THREAD(cuStreamBeginCapture, 10010, cuStreamBeginCapture_v2),
    CALL(cuStreamCreate, 2000, cuStreamCreate),
    CALL(cuStreamDestroy, 4000, cuStreamDestroy_v2),
    WITH_PER_THREAD(cuStreamEndCapture, 10000, cuStreamEndCapture),
    CALL(cuStreamGetCaptureInfo, 12030, cuStreamGetCaptureInfo_v3),
    WITH_PER_THREAD(cuStreamGetCtx, 9020, cuStreamGetCtx),
    CALL(cuStreamGetGreenCtx, 12040, cuStreamGetGreenCtx),
    WITH_PER_THREAD(cuStreamGetId, 12000, cuStreamGetId),
    WITH_PER_THREAD(cuStreamIsCapturing, 10000, cuStreamIsCapturing),
    WITH_PER_THREAD(cuStreamQuery, 2000, cuStreamQuery),
    WITH_PER_THREAD(cuStreamSynchronize, 2000, cuStreamSynchronize),
    WITH_PER_THREAD(cuStreamWaitEvent, 3020, cuStreamWaitEvent),
    CALL(cuThreadExchangeStreamCaptureMode, 10010, cuThreadExchangeStreamCaptureMode),
    CALL(cuUserObjectCreate, 11030, cuUserObjectCreate),
    CALL(cuUserObjectRelease, 11030, cuUserObjectRelease),
};

}  // namespace
}  // namespace stand_in

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  if (!name || !function || flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
    return CUDA_ERROR_INVALID_VALUE;
  *function = nullptr;
  CUdriverProcAddressQueryResult missing = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const auto& entry : stand_in::kEntryPoints) {
    if (std::strcmp(entry.name, name) != 0) continue;
    missing = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    if (entry.since <= version)
      *function = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? entry.per_thread : entry.legacy;
  }
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : missing;
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
  if (CUresult result = cuGetProcAddress_v2(name, function, version, flags, nullptr)) return result;
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
