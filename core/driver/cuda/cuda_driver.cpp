// The driver table of a real GPU.
#include "driver/cuda/cuda_driver.hpp"

#include <unistd.h>

#include <set>
#include <vector>

#include "base/host.hpp"
#include "driver/cuda/checkpoints.hpp"
#include "driver/cuda/events.hpp"
#include "driver/cuda/pinned_slabs.hpp"
#include "driver/page_plans.hpp"

namespace vrampool::core {
namespace {

CUmemLocation location_of(int device) {
  CUmemLocation location{};
  location.type = device == kHost ? CU_MEM_LOCATION_TYPE_HOST : CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = device == kHost ? 0 : device;
  return location;
}

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(const std::string& watch_obstacle) : contexts_(cu_, devices_, watch_obstacle) {
    for (int device = 0; device < devices_; ++device) uuids_.push_back(read_uuid(device));
  }

  const char* name() const override { return "cuda"; }

  int device_count() override { return devices_; }

  int current_device() override {
    Doorway::Bypass bypass;
    CUdevice device = 0;
    return cu_.CtxGetDevice(&device) == CUDA_SUCCESS ? device : 0;
  }

  bool has_context(int device) override { return contexts_.is_in_use(device); }

  void checkpoint() override { Checkpoints::take(); }
  void restore(bool (*wait_for_room)()) override { Checkpoints::restore(wait_for_room); }

  size_t total_memory(int device) override {
    size_t total = 0;
    cu_.DeviceTotalMem.or_throw(&total, device);
    return total;
  }

  std::string uuid(int device) override { return uuids_.at(static_cast<size_t>(device)); }

  bool can_map_pages(int device, size_t page_size) override {
    if (!attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device)) return false;
    CUmemAllocationProp properties = page_properties(device, {});
    size_t granule = 0;
    CUresult result =
        cu_.MemGetAllocationGranularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    return result == CUDA_SUCCESS && page_size % granule == 0;
  }

  const PagePlan& plan_pages(int device, size_t page_size) override {
    return plans_.of(*this, device, [&] {
      auto probe = [&] {
        return probe_pages(*this, device, page_size, advertised_traits(device),
                           [&](PageTraits traits) { return create_page(device, page_size, traits); });
      };
      // Pages need no context, so none is made for asking. But a refusal must not be for want of one.
      PagePlan plan = probe();
      if (plan.addresses > 0 || has_context(device)) return plan;
      DeviceScope scope(*this, device);
      return probe();
    });
  }

  uint32_t notice_context() override { return contexts_.notice_caller(); }

  Contexts& contexts() { return contexts_; }
  bool is_slab(Address start) { return void(std::lock_guard(slabs_mutex_)), slabs_.contains(start); }
  void forget_dead_slabs() {
    std::lock_guard lock(slabs_mutex_);
    std::erase_if(slabs_, [&](Address start) { return !locate(start).kind; });
  }

  bool can_reach(int device, int peer) override {
    int can = 0;
    cu_.DeviceCanAccessPeer.or_throw(&can, device, peer);
    return can;
  }

  bool has_concurrent_managed_access(int device) override {
    return attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, device);
  }

  size_t room_on_host() override { return host::room_to_lock(); }

  void before_fork() override { pinned_slabs_.before_fork(); }
  void after_fork(bool in_child) override { pinned_slabs_.after_fork(in_child); }

  // Every allocation makes these two calls, so all that is rare is kept out of line.
  uint64_t stream_id(Stream stream) override {
    unsigned long long id;
    if (cu_.StreamGetId(as_stream(stream), &id) == CUDA_SUCCESS && contexts_.knows_stream(id)) [[likely]]
      return id;
    return id_of_new_stream(as_stream(stream));
  }

  bool is_capturing(Stream stream) override {
    CUstreamCaptureStatus status;
    if (stream > kPerThreadStream && cu_.StreamIsCapturing(as_stream(stream), &status) == CUDA_SUCCESS)
        [[likely]]
      return status != CU_STREAM_CAPTURE_STATUS_NONE;
    return is_capturing_in_context(stream);
  }

  int enter(int device) override { return contexts_.enter(device); }
  void leave(int token) noexcept override { contexts_.leave(token); }

  DeviceMemory memory() override {
    DeviceMemory memory{};
    cu_.MemGetInfo.or_throw(&memory.free, &memory.total);
    // Windows, under WSL, makes room by moving memory to the host.
    static const bool is_under_windows = access("/dev/dxg", F_OK) == 0;
    memory.free_is_exact = !is_under_windows;
    if (!attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED, current_device())) return memory;
    return memory.with_page_cache(host::available_memory());
  }

  Address reserve_addresses(size_t size, size_t alignment) override {
    CUdeviceptr start = 0;
    cu_.MemAddressReserve.or_throw(&start, size, alignment, 0, 0);
    return start;
  }

  void free_addresses(Address start, size_t size) override { cu_.MemAddressFree.or_throw(start, size); }

  PageHandle create_page(int device, size_t size) override {
    return create_page(device, size, plan_pages(device, size).traits);
  }

  PageHandle create_host_page(int device, size_t size) override {
    host::require_room_to_lock(size);
    CUmemAllocationProp properties = page_properties(device, {plan_pages(device, size).traits.descriptor});
    int node = 0;
    cu_.DeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
    properties.location = {};
    properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    properties.location.id = std::max(node, 0);
    CUmemGenericAllocationHandle page = 0;
    if (cu_.MemCreate(&page, size, &properties, 0) == CUDA_SUCCESS) return page;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;  // not every driver exports such pages
    check_call(cu_.MemCreate(&page, size, &properties, 0), "cuMemCreate in host memory");
    return page;
  }

  void release_page(PageHandle page) override { cu_.MemRelease.or_throw(page); }

  void map(Address start, size_t size, PageHandle page) override {
    cu_.MemMap.or_throw(start, size, 0, page, 0);
  }

  void open(Address start, size_t size, std::span<const int> devices) override {
    std::vector<CUmemAccessDesc> access;
    for (int device : devices) access.push_back({location_of(device), CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
    cu_.MemSetAccess.or_throw(start, size, access.data(), access.size());
  }

  void unmap(Address start, size_t size) override { cu_.MemUnmap.or_throw(start, size); }

  int export_page(Address start) override {
    Checkpoints::rule_out(Checkpoints::kShares);
    CUmemGenericAllocationHandle page = 0;
    cu_.MemRetainAllocationHandle.or_throw(&page, reinterpret_cast<void*>(start));
    int descriptor = -1;
    CUresult result =
        cu_.MemExportToShareableHandle(&descriptor, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    cu_.MemRelease(page);
    check_call(result, "cuMemExportToShareableHandle");
    return descriptor;
  }

  PageHandle import_page(int descriptor, size_t) override {
    Checkpoints::rule_out(Checkpoints::kShares);
    CUmemGenericAllocationHandle page = 0;
    cu_.MemImportFromShareableHandle.or_throw(&page, reinterpret_cast<void*>(intptr_t{descriptor}),
                                              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    return page;
  }

  std::string export_slab(Address start) override {
    Checkpoints::rule_out(Checkpoints::kShares);
    CUipcMemHandle handle{};
    cu_.IpcGetMemHandle.or_throw(&handle, start);
    return {handle.reserved, sizeof handle.reserved};
  }

  Address import_slab(const std::string& bytes) override {
    Checkpoints::rule_out(Checkpoints::kShares);
    CUipcMemHandle handle{};
    bytes.copy(handle.reserved, sizeof handle.reserved);
    CUdeviceptr start = 0;
    cu_.IpcOpenMemHandle.or_throw(&start, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return start;
  }

  void close_imported_slab(Address start) override { cu_.IpcCloseMemHandle.or_throw(start); }

  std::pair<Event, std::string> create_shared_event() override {
    Checkpoints::rule_out(Checkpoints::kShares);
    CUevent event = nullptr;
    if (cu_.EventCreate(&event, CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS)) return {};
    if (CUipcEventHandle handle{}; cu_.IpcGetEventHandle(&handle, event) == CUDA_SUCCESS)
      return {events_.adopt(event), {handle.reserved, sizeof handle.reserved}};
    cu_.EventDestroy(event);
    return {};
  }

  Event import_event(const std::string& bytes) override {
    Checkpoints::rule_out(Checkpoints::kShares);
    CUipcEventHandle handle{};
    bytes.copy(handle.reserved, sizeof handle.reserved);
    CUevent event = nullptr;
    cu_.IpcOpenEventHandle.or_throw(&event, handle);
    return events_.adopt(event);
  }

  Address allocate_slab(Kind kind, size_t size) override {
    if (kind == Kind::pinned) return allocate_pinned(size);
    CUdeviceptr start = 0;
    if (kind == Kind::managed)
      cu_.MemAllocManaged.or_throw(&start, size, CU_MEM_ATTACH_GLOBAL);
    else
      cu_.MemAlloc.or_throw(&start, size);
    std::lock_guard lock(slabs_mutex_);
    slabs_.insert(start);
    return start;
  }

  void free_slab(Kind kind, Address start, size_t) override {
    if (kind != Kind::pinned) {
      (void(std::lock_guard(slabs_mutex_)), slabs_.erase(start));
      return cu_.MemFree.or_throw(start);
    }
    if (!pinned_slabs_.owns(start)) return cu_.MemFreeHost.or_throw(reinterpret_cast<void*>(start));
    unlock_pages(start);
    pinned_slabs_.free(start);
  }

  PointerInfo locate(Address address) override {
    unsigned type = 0, is_managed = 0;
    PointerInfo info;
    CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR};
    void* answers[] = {&type, &is_managed, &info.device, &info.for_kernels, &info.range_start};
    cu_.PointerGetAttributes.or_throw(std::size(which), which, answers, address);
    if (type == 0) return {};
    info.kind = is_managed ? Kind::managed : type == CU_MEMORYTYPE_HOST ? Kind::pinned : Kind::device;
    return info;
  }

  void lock_pages(Address start, size_t size) override {
    cu_.MemHostRegister.or_throw(reinterpret_cast<void*>(start), size,
                                 CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  }

  void unlock_pages(Address start) override {
    cu_.MemHostUnregister.or_throw(reinterpret_cast<void*>(start));
  }

  void prefetch(Address start, size_t size, int location, Stream stream) override {
    PushedContext pushed = contexts_.for_stream(stream);
    cu_.MemPrefetchAsync.or_throw(start, size, location_of(location), 0, as_stream(stream));
  }

  void advise(Address start, size_t size, Advice advice, int location) override {
    static_assert(static_cast<int>(Advice::unset_accessed_by) == CU_MEM_ADVISE_UNSET_ACCESSED_BY);
    cu_.MemAdvise.or_throw(start, size, static_cast<CUmem_advise>(advice), location_of(location));
  }

  Stream create_stream() override {
    CUstream stream = nullptr;
    cu_.StreamCreate.or_throw(&stream, CU_STREAM_NON_BLOCKING);
    return reinterpret_cast<Stream>(stream);
  }

  void destroy_stream(Stream stream) override { cu_.StreamDestroy.or_throw(as_stream(stream)); }

  void copy(Address to, Address from, size_t size, Stream stream) override {
    PushedContext pushed = contexts_.for_stream(stream);
    cu_.MemcpyAsync.or_throw(to, from, size, as_stream(stream));
  }

  void copy_between_devices(Address to, int to_device, Address from, int from_device, size_t size,
                            Stream stream) override {
    CUcontext to_context = contexts_.primary(to_device), from_context = contexts_.primary(from_device);
    PushedContext pushed = contexts_.for_stream(stream);
    cu_.MemcpyPeerAsync.or_throw(to, to_context, from, from_context, size, as_stream(stream));
  }

  void fill(Address start, size_t size, uint8_t value, Stream stream) override {
    PushedContext pushed = contexts_.for_stream(stream);
    cu_.MemsetD8Async.or_throw(start, value, size, as_stream(stream));
  }

  void synchronize(Stream stream) override {
    PushedContext pushed = contexts_.for_stream(stream);
    cu_.StreamSynchronize.or_throw(as_stream(stream));
  }

  bool is_idle(Stream stream) override {
    PushedContext pushed = contexts_.for_stream(stream);
    CUresult result = cu_.StreamQuery(as_stream(stream));
    if (result != CUDA_ERROR_NOT_READY) check_call(result, "cuStreamQuery");
    return result == CUDA_SUCCESS;
  }

  Event record_event(Stream stream) override { return events_.record(stream); }
  void record_again(Event event, Stream stream) override { events_.record_again(event, stream); }
  Event record_device_event() override { return events_.record_device(current_device()); }
  Event record_time(Stream stream) override { return events_.record(stream, CU_EVENT_DEFAULT); }
  double seconds_between(Event start, Event end) override { return events_.seconds_between(start, end); }
  bool has_finished(Event event) override { return events_.has_finished(event); }
  void wait_on_host(Event event) override { events_.wait_on_host(event); }
  void wait_on_stream(Stream stream, Event event) override { events_.wait_on_stream(stream, event); }
  void destroy_event(Event event) noexcept override { events_.destroy(event); }

  uint64_t capture_id(Stream stream) override { return capture_of(stream).id; }

  bool blocking_stream_is_capturing() override {
    PushedContext pushed = contexts_.for_stream(kLegacyStream);
    return cu_.blocking_stream_is_capturing();
  }

  void when_graph_is_gone(Stream capturing, std::function<void()> callback) override {
    using Callback = std::function<void()>;
    CUgraph graph = capture_of(capturing).graph;
    auto owned = std::make_unique<Callback>(std::move(callback));
    CUhostFn call_and_delete = [](void* data) {
      (*std::unique_ptr<Callback>(static_cast<Callback*>(data)))();
    };
    CUuserObject object = nullptr;
    cu_.UserObjectCreate.or_throw(&object, owned.get(), call_and_delete, 1,
                                  CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    static_cast<void>(owned.release());
    if (CUresult result = cu_.GraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)) {
      cu_.UserObjectRelease(object, 1);
      fail_call(result, "cuGraphRetainUserObject");
    }
  }

 private:
  struct CaptureInfo {
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
  };

  int count_devices() const {
    cu_.initialise();
    int count = 0;
    cu_.DeviceGetCount.or_throw(&count);
    return count;
  }

  std::string read_uuid(int device) const {
    CUuuid id{};
    cu_.DeviceGetUuid.or_throw(&id, device);
    std::string text = "GPU";
    for (size_t index = 0; index < sizeof id.bytes; ++index) {
      if (index % 2 == 0 && index != 2 && index <= 10) text += '-';
      for (int shift : {4, 0}) text += "0123456789abcdef"[id.bytes[index] >> shift & 15];
    }
    return text;
  }

  // Pays for a context only on a thread that has none.
  template <class Call>
  void ask(Call call, const char* name) {
    CUresult result = call();
    if (result == CUDA_ERROR_INVALID_CONTEXT) [[unlikely]] {
      DeviceScope scope(*this, device_in_use(*this));
      result = call();
    }
    check_call(result, name);
  }

  [[gnu::noinline]] uint64_t id_of_new_stream(CUstream stream) {
    unsigned long long id = 0;
    ask([&] { return cu_.StreamGetId(stream, &id); }, "cuStreamGetId");
    if (!contexts_.knows_stream(id)) contexts_.notice_stream(stream, id);
    return id;
  }

  [[gnu::noinline]] bool is_capturing_in_context(Stream stream) {
    CUstreamCaptureStatus status{};
    PushedContext pushed = contexts_.for_stream(stream);
    ask([&] { return cu_.StreamIsCapturing(as_stream(stream), &status); }, "cuStreamIsCapturing");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  // Libraries hand kernels the host address of pinned memory, so ours is used only where that works.
  Address allocate_pinned(size_t size) {
    if (attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, current_device())) {
      Address start = 0;
      try {
        lock_pages(start = pinned_slabs_.allocate(size), size);
        return start;
      } catch (const Error&) {  // the driver's own way may still work, and reports if it does not
        if (start) pinned_slabs_.free(start);
      }
    }
    void* start = nullptr;
    cu_.MemHostAlloc.or_throw(&start, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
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
    cu_.MemCreate.or_throw(&page, size, &properties, 0);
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

  CaptureInfo capture_of(Stream stream) {
    CUstreamCaptureStatus status{};
    CaptureInfo info;
    PushedContext pushed = contexts_.for_stream(stream);
    cu_.StreamGetCaptureInfo.or_throw(as_stream(stream), &status, &info.id, &info.graph, nullptr, nullptr,
                                      nullptr);
    return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? info : CaptureInfo{};
  }

  const CudaLibrary& cu_ = CudaLibrary::instance();
  std::mutex slabs_mutex_;
  std::set<Address> slabs_;  // of device and managed memory
  PinnedSlabs pinned_slabs_;
  PagePlans plans_;
  const int devices_ = count_devices();
  std::vector<std::string> uuids_;  // which a process in deep sleep could not ask for
  Contexts contexts_;
  Events events_{cu_, contexts_};
};

}  // namespace

constinit thread_local int OwnCall::depth_ = 0;

Contexts& contexts_of(Driver& driver) { return dynamic_cast<CudaDriver&>(driver).contexts(); }
bool is_slab_of(Driver& driver, Address start) { return dynamic_cast<CudaDriver&>(driver).is_slab(start); }
void forget_dead_slabs(Driver& driver) { dynamic_cast<CudaDriver&>(driver).forget_dead_slabs(); }

void check_cuda_driver() { CudaLibrary::check_presence(); }

std::unique_ptr<Driver> open_cuda_driver(const std::string& watch_obstacle) {
  return std::make_unique<CudaDriver>(watch_obstacle);
}

}  // namespace vrampool::core
