// The table of driver calls: the only seam between the pool and a device. A call that fails throws Error.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "driver/doorway.hpp"

namespace vrampool::core {

using Address = uintptr_t;
using Stream = uintptr_t;
using Event = uintptr_t;
using PageHandle = uint64_t;

// 0 also names the legacy stream.
constexpr Stream kLegacyStream = 1;
constexpr Stream kPerThreadStream = 2;

enum class Kind { device = VRAMPOOL_DEVICE, pinned = VRAMPOOL_PINNED, managed = VRAMPOOL_MANAGED };

struct DeviceMemory {
  size_t free, total;
  bool free_is_exact = true;  // not where the system finds more when it is asked for it

  // An integrated device's driver counts the page cache as used, though the system drops it for whoever asks.
  DeviceMemory with_page_cache(size_t available_on_host) const {
    return {std::max(free, std::min(available_on_host, total)), total, false};
  }
  // More than this is not worth asking for.
  size_t obtainable() const { return free_is_exact ? free : total; }
};

// The ways in which others may reach a page.
struct PageTraits {
  bool descriptor = false;  // another process, by a file descriptor
  bool rdma = false;        // a network card
  bool fabric = false;      // UCX and NIXL, over NVLink
  bool operator==(const PageTraits&) const = default;
};

// What a device turned out to allow.
struct PagePlan {
  size_t addresses = 0;  // for a pool's range. 0 if the pool must use slabs
  PageTraits traits;
  std::vector<std::string> refusals;  // what was tried first, and why it failed
};

// What the driver knows of an address.
struct PointerInfo {
  std::optional<Kind> kind;  // none for pageable host memory
  int device = 0;
  Address for_kernels = 0;
  Address range_start = 0;  // of the driver's allocation, or of what was registered
};

// As a location for managed memory, beside the devices' numbers.
constexpr int kHost = -1;

// In the driver's order.
enum class Advice {
  read_mostly = 1,
  unset_read_mostly,
  preferred_location,
  unset_preferred_location,
  accessed_by,
  unset_accessed_by
};

class Driver {
 public:
  virtual ~Driver() = default;
  virtual const char* name() const = 0;

  // These create no context.
  virtual int device_count() = 0;
  virtual int current_device() = 0;
  virtual bool has_context(int device) = 0;
  virtual size_t total_memory(int device) = 0;
  // The same in every process, as NVML writes it. Each numbers the devices in its own way.
  virtual std::string uuid(int device) = 0;
  // By its attributes, which plan_pages() puts to the test.
  virtual bool can_map_pages(int device, size_t page_size) = 0;
  // The first call tries a page. On a full card it throws the shortage, and the next call tries again.
  virtual const PagePlan& plan_pages(int device, size_t page_size) = 0;
  virtual bool can_reach(int device, int peer) = 0;
  // Without it, managed memory takes no hints.
  virtual bool has_concurrent_managed_access(int device) = 0;
  // How much more host memory can be locked now.
  virtual size_t room_on_host() = 0;

  // For a driver whose own state a fork would share or cut in half.
  virtual void before_fork() {}
  virtual void after_fork(bool /*in_child*/) {}

  // Behind the closed doorway. The first takes all that the process has off its cards, or throws and changes
  // nothing. While the second lacks room it calls back, until that says no. If it throws, all is lost.
  virtual void checkpoint() = 0;
  virtual void restore(bool (*wait_for_room)()) = 0;

  // Tells apart the contexts that callers have current, since each has its own default streams. It is 0 for a
  // primary context, or none. From then on fences cover that context, as they do one whose stream's id is
  // asked for. Within a DeviceScope, a default stream is still that of the caller's context.
  virtual uint32_t notice_context() = 0;

  // Any thread may ask these about a live stream. Asking a capturing one for its id invalidates the capture.
  virtual uint64_t stream_id(Stream stream) = 0;
  virtual bool is_capturing(Stream stream) = 0;

  // Everything below needs a DeviceScope.
  virtual int enter(int device) = 0;
  virtual void leave(int token) noexcept = 0;
  virtual DeviceMemory memory() = 0;

  virtual Address reserve_addresses(size_t size, size_t alignment) = 0;
  virtual void free_addresses(Address start, size_t size) = 0;
  virtual PageHandle create_page(int device, size_t size) = 0;
  // In host memory. Once it is mapped and opened, kernels use it over the bus.
  virtual PageHandle create_host_page(int device, size_t size) = 0;
  virtual void release_page(PageHandle page) = 0;
  virtual void map(Address start, size_t size, PageHandle page) = 0;
  virtual void open(Address start, size_t size, std::span<const int> devices) = 0;
  // It does not wait for kernels, so the caller must know that none uses these addresses.
  virtual void unmap(Address start, size_t size) = 0;

  // A file descriptor for the page that is mapped here, which the caller closes.
  virtual int export_page(Address start) = 0;
  virtual PageHandle import_page(int descriptor, size_t size) = 0;
  virtual std::string export_slab(Address start) = 0;
  virtual Address import_slab(const std::string& handle) = 0;
  virtual void close_imported_slab(Address start) = 0;
  // An event that another process can wait for, and its handle. The event is 0 where there are none.
  virtual std::pair<Event, std::string> create_shared_event() { return {}; }
  virtual Event import_event(const std::string& /*handle*/) { refuse("this device has no shared events"); }

  virtual Address allocate_slab(Kind kind, size_t size) = 0;
  // Waits for running kernels.
  virtual void free_slab(Kind kind, Address start, size_t size) = 0;

  virtual PointerInfo locate(Address address) = 0;
  virtual void lock_pages(Address start, size_t size) = 0;
  virtual void unlock_pages(Address start) = 0;
  virtual void prefetch(Address start, size_t size, int location, Stream stream) = 0;
  virtual void advise(Address start, size_t size, Advice advice, int location) = 0;

  virtual Stream create_stream() = 0;
  virtual void destroy_stream(Stream stream) = 0;
  virtual void copy(Address to, Address from, size_t size, Stream stream) = 0;
  // Where one can't reach the other, a plain copy fails on mapped pages.
  virtual void copy_between_devices(Address to, int to_device, Address from, int from_device, size_t size,
                                    Stream stream) = 0;
  virtual void fill(Address start, size_t size, uint8_t value, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;
  // Unlike a new event, which takes a while to pass through even an idle stream, this answers at once.
  virtual bool is_idle(Stream stream) = 0;

  virtual Event record_event(Stream stream) = 0;
  virtual void record_again(Event event, Stream stream) = 0;
  // Covers the work queued on all of the device's streams. Returns 0 if a capture is open, having invalidated
  // it.
  virtual Event record_device_event() = 0;
  // An event that also notes when it was reached. Both must have finished before they are compared.
  virtual Event record_time(Stream stream) = 0;
  virtual double seconds_between(Event start, Event end) = 0;
  virtual bool has_finished(Event event) = 0;
  virtual void wait_on_host(Event event) = 0;
  virtual void wait_on_stream(Stream stream, Event event) = 0;
  virtual void destroy_event(Event event) noexcept = 0;

  // Of the capture that the stream is in, or 0 if it is in none that is still valid.
  virtual uint64_t capture_id(Stream stream) = 0;
  // True while a stream that synchronises with the legacy stream is capturing.
  virtual bool blocking_stream_is_capturing() = 0;
  // Calls back, on any thread, once the graph being captured and all its executables are destroyed.
  virtual void when_graph_is_gone(Stream capturing, std::function<void()> callback) = 0;
};

// The device to work through when any would do, chosen so as not to create a context.
inline int device_in_use(Driver& driver) {
  int current = driver.current_device();
  if (driver.has_context(current)) return current;
  for (int device = 0; device < driver.device_count(); ++device)
    if (driver.has_context(device)) return device;
  return current;
}

// Makes a device current on this thread, and lifts the ban that open captures put on some calls.
class DeviceScope {
 public:
  DeviceScope(Driver& driver, int device) : driver_(driver), token_(driver.enter(device)) {}
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() { driver_.leave(token_); }

 private:
  Driver& driver_;
  int token_;
};

class OwnedEvent {
 public:
  OwnedEvent(Driver& driver, Event event) : driver_(driver), event_(event) {}
  OwnedEvent(OwnedEvent&& other) noexcept : driver_(other.driver_), event_(std::exchange(other.event_, 0)) {}
  ~OwnedEvent() {
    if (event_) driver_.destroy_event(event_);
  }
  operator Event() const { return event_; }

 private:
  Driver& driver_;
  Event event_;
};

// Makes the follower's future work wait for the leader's queued work.
inline void order_streams(Driver& driver, Stream leader, Stream follower) {
  driver.wait_on_stream(follower, OwnedEvent(driver, driver.record_event(leader)));
}

// The way to the calls that create, map, open, unmap or release memory, so that none goes uncounted.
class CountedDriver {
 public:
  explicit CountedDriver(Driver& driver) : driver_(driver) {}
  Driver* operator->() {
    ++calls_;
    calls_of_all.fetch_add(1, std::memory_order_relaxed);
    return &driver_;
  }
  Driver& uncounted() { return driver_; }
  uint64_t calls() const { return calls_; }
  // Shows, with no lock, that something long is getting on.
  static inline std::atomic<uint64_t> calls_of_all = 0;

 private:
  Driver& driver_;
  uint64_t calls_ = 0;
};

// Throws if there is no driver that is new enough. Does not initialise CUDA, so forks can still use it.
void check_cuda_driver();
std::unique_ptr<Driver> open_cuda_driver(const std::string& watch_obstacle);

}  // namespace vrampool::core
