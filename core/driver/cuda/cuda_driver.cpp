// The driver table of a real GPU. It works in each device's primary context, as every library does.
#include <atomic>
#include <vector>

#include "driver/cuda/cuda_library.hpp"
#include "driver/cuda/host_pages.hpp"
#include "driver/page_plans.hpp"

namespace vrampool::core {
namespace {

CUstream as_stream(Stream stream) { return reinterpret_cast<CUstream>(stream); }
CUevent as_event(Event event) { return reinterpret_cast<CUevent>(event); }

CUmemLocation location_of(int device) {
  CUmemLocation location{};
  location.type = device == kHost ? CU_MEM_LOCATION_TYPE_HOST : CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = device == kHost ? 0 : device;
  return location;
}

class CudaDriver final : public Driver {
 public:
  const char* name() const override { return "cuda"; }

  int device_count() override {
    int count = 0;
    check(cu_.DeviceGetCount(&count), "cuDeviceGetCount");
    return count;
  }

  int current_device() override {
    CUdevice device = 0;
    return cu_.CtxGetDevice(&device) == CUDA_SUCCESS ? device : 0;
  }

  bool has_context(int device) override {
    unsigned flags = 0;
    int active = 0;
    check(cu_.DevicePrimaryCtxGetState(device, &flags, &active), "cuDevicePrimaryCtxGetState");
    return active;
  }

  size_t total_memory(int device) override {
    size_t total = 0;
    check(cu_.DeviceTotalMem(&total, device), "cuDeviceTotalMem");
    return total;
  }

  bool can_map_pages(int device, size_t page_size) override {
    if (!attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device)) return false;
    CUmemAllocationProp properties = page_properties(device, {});
    size_t granule = 0;
    CUresult result =
        cu_.MemGetAllocationGranularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return result == CUDA_SUCCESS && page_size % granule == 0;
  }

  const PagePlan& plan_pages(int device, size_t page_size) override {
    return plans_.of(device, [&] {
      return probe_pages(*this, device, page_size, advertised_traits(device),
                         [&](PageTraits traits) { return create_page(device, page_size, traits); });
    });
  }

  uint32_t notice_context() override { return 0; }

  bool can_reach(int device, int peer) override {
    int can = 0;
    check(cu_.DeviceCanAccessPeer(&can, device, peer), "cuDeviceCanAccessPeer");
    return can;
  }

  bool has_concurrent_managed_access(int device) override {
    return attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, device);
  }

  void before_fork() override { host_pages_.before_fork(); }
  void after_fork(bool in_child) override { host_pages_.after_fork(in_child); }

  uint64_t stream_id(Stream stream) override {
    unsigned long long id = 0;
    ask([&] { return cu_.StreamGetId(as_stream(stream), &id); }, "cuStreamGetId");
    return id;
  }

  bool is_capturing(Stream stream) override {
    CUstreamCaptureStatus status{};
    ask([&] { return cu_.StreamIsCapturing(as_stream(stream), &status); }, "cuStreamIsCapturing");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  int enter(int device) override {
    CUcontext context = contexts_[device];
    if (!context) {
      check(cu_.DevicePrimaryCtxRetain(&context, device), "cuDevicePrimaryCtxRetain");
      contexts_[device] = context;
    }
    // Programs count on their first allocation leaving a context current, as cudaMalloc does.
    if (CUcontext current = nullptr; device == 0 && cu_.CtxGetCurrent(&current) == CUDA_SUCCESS && !current)
      cu_.CtxSetCurrent(context);
    check(cu_.CtxPushCurrent(context), "cuCtxPushCurrent");
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cu_.ThreadExchangeStreamCaptureMode(&mode);
    return mode;
  }

  void leave(int token) noexcept override {
    auto mode = static_cast<CUstreamCaptureMode>(token);
    cu_.ThreadExchangeStreamCaptureMode(&mode);
    CUcontext context = nullptr;
    cu_.CtxPopCurrent(&context);
  }

  DeviceMemory memory() override {
    DeviceMemory memory{};
    check(cu_.MemGetInfo(&memory.free, &memory.total), "cuMemGetInfo");
    return memory;
  }

  Address reserve_addresses(size_t size, size_t alignment) override {
    CUdeviceptr start = 0;
    check(cu_.MemAddressReserve(&start, size, alignment, 0, 0), "cuMemAddressReserve");
    return start;
  }

  void free_addresses(Address start, size_t size) override {
    check(cu_.MemAddressFree(start, size), "cuMemAddressFree");
  }

  PageHandle create_page(int device, size_t size) override {
    return create_page(device, size, plan_pages(device, size).traits);
  }

  void release_page(PageHandle page) override { check(cu_.MemRelease(page), "cuMemRelease"); }

  void map(Address start, size_t size, PageHandle page) override {
    check(cu_.MemMap(start, size, 0, page, 0), "cuMemMap");
  }

  void open(Address start, size_t size, std::span<const int> devices) override {
    std::vector<CUmemAccessDesc> access;
    for (int device : devices) access.push_back({location_of(device), CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    check(cu_.MemSetAccess(start, size, access.data(), access.size()), "cuMemSetAccess");
  }

  void unmap(Address start, size_t size) override { check(cu_.MemUnmap(start, size), "cuMemUnmap"); }

  int export_page(Address start) override {
    CUmemGenericAllocationHandle page = 0;
    check(cu_.MemRetainAllocationHandle(&page, reinterpret_cast<void*>(start)),
          "cuMemRetainAllocationHandle");
    int descriptor = -1;
    CUresult result =
        cu_.MemExportToShareableHandle(&descriptor, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    cu_.MemRelease(page);
    check(result, "cuMemExportToShareableHandle");
    return descriptor;
  }

  PageHandle import_page(int descriptor, size_t) override {
    CUmemGenericAllocationHandle page = 0;
    check(cu_.MemImportFromShareableHandle(&page, reinterpret_cast<void*>(intptr_t{descriptor}),
                                           CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
          "cuMemImportFromShareableHandle");
    return page;
  }

  std::string export_slab(Address start) override {
    CUipcMemHandle handle{};
    check(cu_.IpcGetMemHandle(&handle, start), "cuIpcGetMemHandle");
    return {handle.reserved, sizeof handle.reserved};
  }

  Address import_slab(const std::string& bytes) override {
    CUipcMemHandle handle{};
    bytes.copy(handle.reserved, sizeof handle.reserved);
    CUdeviceptr start = 0;
    check(cu_.IpcOpenMemHandle(&start, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), "cuIpcOpenMemHandle");
    return start;
  }

  void close_imported_slab(Address start) override {
    check(cu_.IpcCloseMemHandle(start), "cuIpcCloseMemHandle");
  }

  std::pair<Event, std::string> create_shared_event() override {
    CUevent event = nullptr;
    if (cu_.EventCreate(&event, CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)) return {};
    if (CUipcEventHandle handle{}; cu_.IpcGetEventHandle(&handle, event) == CUDA_SUCCESS)
      return {reinterpret_cast<Event>(event), {handle.reserved, sizeof handle.reserved}};
    cu_.EventDestroy(event);
    return {};
  }

  Event import_event(const std::string& bytes) override {
    CUipcEventHandle handle{};
    bytes.copy(handle.reserved, sizeof handle.reserved);
    CUevent event = nullptr;
    check(cu_.IpcOpenEventHandle(&event, handle), "cuIpcOpenEventHandle");
    return reinterpret_cast<Event>(event);
  }

  Address allocate_slab(Kind kind, size_t size) override {
    if (kind == Kind::pinned) return allocate_pinned(size);
    CUdeviceptr start = 0;
    if (kind == Kind::managed)
      check(cu_.MemAllocManaged(&start, size, CU_MEM_ATTACH_GLOBAL), "cuMemAllocManaged");
    else
      check(cu_.MemAlloc(&start, size), "cuMemAlloc");
    return start;
  }

  void free_slab(Kind kind, Address start, size_t) override {
    if (kind != Kind::pinned) return check(cu_.MemFree(start), "cuMemFree");
    if (!host_pages_.owns(start))
      return check(cu_.MemFreeHost(reinterpret_cast<void*>(start)), "cuMemFreeHost");
    unlock_pages(start);
    host_pages_.free(start);
  }

  PointerInfo locate(Address address) override {
    unsigned type = 0, is_managed = 0;
    PointerInfo info;
    CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR};
    void* answers[] = {&type, &is_managed, &info.device, &info.for_kernels, &info.range_start};
    check(cu_.PointerGetAttributes(std::size(which), which, answers, address), "cuPointerGetAttributes");
    if (type == 0) return {};
    info.kind = is_managed ? Kind::managed : type == CU_MEMORYTYPE_HOST ? Kind::pinned : Kind::device;
    return info;
  }

  void lock_pages(Address start, size_t size) override {
    check(cu_.MemHostRegister(reinterpret_cast<void*>(start), size,
                              CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
          "cuMemHostRegister");
  }

  void unlock_pages(Address start) override {
    check(cu_.MemHostUnregister(reinterpret_cast<void*>(start)), "cuMemHostUnregister");
  }

  void prefetch(Address start, size_t size, int location, Stream stream) override {
    check(cu_.MemPrefetchAsync(start, size, location_of(location), 0, as_stream(stream)),
          "cuMemPrefetchAsync");
  }

  void advise(Address start, size_t size, Advice advice, int location) override {
    static_assert(static_cast<int>(Advice::unset_accessed_by) == CU_MEM_ADVISE_UNSET_ACCESSED_BY);
    check(cu_.MemAdvise(start, size, static_cast<CUmem_advise>(advice), location_of(location)),
          "cuMemAdvise");
  }

  DefaultPoolUsage default_pool_usage(int device) override {
    CUmemoryPool pool = default_pool(device);
    auto read = [&](CUmemPool_attribute which) {
      cuuint64_t bytes = 0;
      check(cu_.MemPoolGetAttribute(pool, which, &bytes), "cuMemPoolGetAttribute");
      return bytes;
    };
    return {read(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), read(CU_MEMPOOL_ATTR_USED_MEM_CURRENT)};
  }

  void trim_default_pool(int device) override {
    // The driver keeps a freed block until a synchronise has shown it that the free is over.
    check(cu_.CtxSynchronize(), "cuCtxSynchronize");
    check(cu_.MemPoolTrimTo(default_pool(device), 0), "cuMemPoolTrimTo");
  }

  Stream create_stream() override {
    CUstream stream = nullptr;
    check(cu_.StreamCreate(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
    return reinterpret_cast<Stream>(stream);
  }

  void destroy_stream(Stream stream) override {
    check(cu_.StreamDestroy(as_stream(stream)), "cuStreamDestroy");
  }

  void copy(Address to, Address from, size_t size, Stream stream) override {
    check(cu_.MemcpyAsync(to, from, size, as_stream(stream)), "cuMemcpyAsync");
  }

  void fill(Address start, size_t size, uint8_t value, Stream stream) override {
    check(cu_.MemsetD8Async(start, value, size, as_stream(stream)), "cuMemsetD8Async");
  }

  void synchronize(Stream stream) override {
    check(cu_.StreamSynchronize(as_stream(stream)), "cuStreamSynchronize");
  }

  Event record_event(Stream stream) override {
    Event event = create_event();
    CUresult result = cu_.EventRecord(as_event(event), as_stream(stream));
    if (result == CUDA_ERROR_INVALID_HANDLE) {  // the stream is of another context, such as a peer's
      destroy_event(event);
      event = create_event_beside(stream);
      result = cu_.EventRecord(as_event(event), as_stream(stream));
    }
    if (result) {
      destroy_event(event);
      fail(result, "cuEventRecord");
    }
    return event;
  }

  void record_again(Event event, Stream stream) override {
    check(cu_.EventRecord(as_event(event), as_stream(stream)), "cuEventRecord");
  }

  Event record_device_event() override {
    CUcontext context = nullptr;
    check(cu_.CtxGetCurrent(&context), "cuCtxGetCurrent");
    Event event = create_event();
    if (CUresult result = cu_.CtxRecordEvent(context, as_event(event))) {
      destroy_event(event);
      if (result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) return 0;
      fail(result, "cuCtxRecordEvent");
    }
    return event;
  }

  bool has_finished(Event event) override {
    CUresult result = cu_.EventQuery(as_event(event));
    if (result == CUDA_ERROR_NOT_READY) return false;
    check(result, "cuEventQuery");
    return true;
  }

  void wait_on_host(Event event) override {
    check(cu_.EventSynchronize(as_event(event)), "cuEventSynchronize");
  }

  void wait_on_stream(Stream stream, Event event) override {
    check(cu_.StreamWaitEvent(as_stream(stream), as_event(event), 0), "cuStreamWaitEvent");
  }

  void destroy_event(Event event) noexcept override { cu_.EventDestroy(as_event(event)); }

  uint64_t capture_id(Stream stream) override { return capture_of(stream).id; }

  bool blocking_stream_is_capturing() override {
    CUstreamCaptureStatus status{};
    return cu_.StreamIsCapturing(CU_STREAM_LEGACY, &status) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }

  void when_graph_is_gone(Stream capturing, std::function<void()> callback) override {
    using Callback = std::function<void()>;
    CUgraph graph = capture_of(capturing).graph;
    auto owned = std::make_unique<Callback>(std::move(callback));
    CUhostFn call_and_delete = [](void* data) {
      (*std::unique_ptr<Callback>(static_cast<Callback*>(data)))();
    };
    CUuserObject object = nullptr;
    check(cu_.UserObjectCreate(&object, owned.get(), call_and_delete, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "cuUserObjectCreate");
    static_cast<void>(owned.release());
    if (CUresult result = cu_.GraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)) {
      cu_.UserObjectRelease(object, 1);
      fail(result, "cuGraphRetainUserObject");
    }
  }

 private:
  struct CaptureInfo {
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
  };

  [[noreturn, gnu::cold]] void fail(CUresult result, const char* call) const {
    throw Error(result == CUDA_ERROR_OUT_OF_MEMORY ? VRAMPOOL_OUT_OF_MEMORY : VRAMPOOL_DRIVER_ERROR,
                std::string(call) + " failed with " + cu_.describe(result));
  }

  void check(CUresult result, const char* call) const {
    if (result != CUDA_SUCCESS) [[unlikely]]
      fail(result, call);
  }

  // Pays for a context only on a thread that has none.
  template <class Call>
  void ask(Call call, const char* name) {
    CUresult result = call();
    if (result == CUDA_ERROR_INVALID_CONTEXT) [[unlikely]] {
      DeviceScope scope(*this, device_in_use(*this));
      result = call();
    }
    check(result, name);
  }

  // Libraries hand kernels the host address of pinned memory, so ours is used only where that works.
  Address allocate_pinned(size_t size) {
    if (attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, current_device())) {
      Address start = 0;
      try {
        lock_pages(start = host_pages_.allocate(size), size);
        return start;
      } catch (const Error&) {  // the driver's own way may still work, and reports if it does not
        if (start) host_pages_.free(start);
      }
    }
    void* start = nullptr;
    check(cu_.MemHostAlloc(&start, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
          "cuMemHostAlloc");
    return reinterpret_cast<Address>(start);
  }

  bool attribute(CUdevice_attribute which, int device) const {
    int value = 0;
    return cu_.DeviceGetAttribute(&value, which, device) == CUDA_SUCCESS && value;
  }

  // NCCL needs the first two to register a buffer, and UCX the third to use NVLink.
  PageTraits advertised_traits(int device) const {
    return {attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device),
            attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device),
            attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, device)};
  }

  PageHandle create_page(int device, size_t size, PageTraits traits) {
    CUmemAllocationProp properties = page_properties(device, traits);
    CUmemGenericAllocationHandle page = 0;
    check(cu_.MemCreate(&page, size, &properties, 0), "cuMemCreate");
    return page;
  }

  static CUmemAllocationProp page_properties(int device, PageTraits traits) {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location_of(device);
    properties.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(
        (traits.descriptor ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0) |
        (traits.fabric ? CU_MEM_HANDLE_TYPE_FABRIC : 0));
    properties.allocFlags.gpuDirectRDMACapable = traits.rdma;
    return properties;
  }

  CUmemoryPool default_pool(int device) const {
    CUmemoryPool pool = nullptr;
    check(cu_.DeviceGetDefaultMemPool(&pool, device), "cuDeviceGetDefaultMemPool");
    return pool;
  }

  Event create_event() {
    CUevent event = nullptr;
    check(cu_.EventCreate(&event, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
    return reinterpret_cast<Event>(event);
  }

  Event create_event_beside(Stream stream) {
    CUcontext context = nullptr;
    check(cu_.StreamGetCtx(as_stream(stream), &context), "cuStreamGetCtx");
    check(cu_.CtxPushCurrent(context), "cuCtxPushCurrent");
    CUevent event = nullptr;
    CUresult result = cu_.EventCreate(&event, CU_EVENT_DISABLE_TIMING);
    cu_.CtxPopCurrent(&context);
    check(result, "cuEventCreate");
    return reinterpret_cast<Event>(event);
  }

  CaptureInfo capture_of(Stream stream) {
    CUstreamCaptureStatus status{};
    CaptureInfo info;
    check(cu_.StreamGetCaptureInfo(as_stream(stream), &status, &info.id, &info.graph, nullptr, nullptr,
                                   nullptr),
          "cuStreamGetCaptureInfo");
    return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? info : CaptureInfo{};
  }

  CudaLibrary cu_;
  HostPages host_pages_;
  PagePlans plans_;
  std::vector<std::atomic<CUcontext>> contexts_{static_cast<size_t>(device_count())};
};

}  // namespace

void check_cuda_driver() { CudaLibrary::check_presence(); }

std::unique_ptr<Driver> open_cuda_driver() { return std::make_unique<CudaDriver>(); }

}  // namespace vrampool::core
