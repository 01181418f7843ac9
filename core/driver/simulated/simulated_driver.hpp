// The driver table of a simulated device, for replays and tests with no GPU.
#pragma once

#include <atomic>
#include <mutex>

#include "driver/page_plans.hpp"
#include "driver/simulated/simulated_memory.hpp"
#include "driver/simulated/simulated_streams.hpp"

namespace vrampool::core {

class SimulatedDriver final : public Driver {
 public:
  SimulatedDriver(int devices, size_t bytes_each, const std::vector<std::string>& card_files = {})
      : devices_(devices), memory_(devices, bytes_each, card_files) {}

  const char* name() const override { return "simulated"; }
  int device_count() override { return devices_; }
  int current_device() override { return current_; }
  bool has_context(int device) override;
  size_t total_memory(int device) override { return locked(memory_)->memory(device).total; }
  std::string uuid(int device) override { return memory_.uuid(device); }
  bool can_map_pages(int, size_t) override { return machine().has_pages; }
  const PagePlan& plan_pages(int device, size_t page_size) override;
  uint32_t notice_context() override;
  size_t room_on_host() override { return SIZE_MAX; }  // untouched pages cost nothing
  bool can_reach(int device, int peer) override { return device != peer && machine().has_peer_access; }
  bool has_concurrent_managed_access(int) override { return concurrent_managed_access_; }
  void before_fork() override { mutex_.lock(); }
  void after_fork(bool in_child) override;
  void checkpoint() override;
  void restore(bool (*wait_for_room)()) override;
  uint64_t stream_id(Stream stream) override;
  bool is_capturing(Stream stream) override;
  int enter(int device) override;
  void leave(int token) noexcept override;
  DeviceMemory memory() override;
  Address reserve_addresses(size_t size, size_t alignment) override;
  void free_addresses(Address start, size_t size) override { fallible(memory_)->free_addresses(start, size); }
  PageHandle create_page(int device, size_t size) override;
  PageHandle create_host_page(int device, size_t size) override;
  void release_page(PageHandle page) override;
  void map(Address start, size_t size, PageHandle page) override {
    fallible(memory_)->map(start, size, page);
  }
  void open(Address start, size_t size, std::span<const int> devices) override {
    fallible(memory_)->open(start, size, devices);
  }
  void unmap(Address start, size_t size) override;
  int export_page(Address start) override { return fallible(memory_)->export_page(start); }
  PageHandle import_page(int descriptor, size_t size) override {
    return fallible(memory_)->import_page(descriptor, size);
  }
  std::string export_slab(Address) override { refuse_slab_sharing(); }
  Address import_slab(const std::string&) override { refuse_slab_sharing(); }
  void close_imported_slab(Address) override { refuse_slab_sharing(); }
  Address allocate_slab(Kind kind, size_t size) override;
  void free_slab(Kind kind, Address start, size_t size) override;
  PointerInfo locate(Address address) override { return locked(memory_)->info(address); }
  void lock_pages(Address start, size_t size) override { fallible(memory_)->lock_pages(start, size); }
  void unlock_pages(Address start) override { fallible(memory_)->unlock_pages(start); }
  void prefetch(Address start, size_t size, int, Stream) override { take_hint(start, size); }
  void advise(Address start, size_t size, Advice, int) override { take_hint(start, size); }

  Stream create_stream() override { return fallible(streams_)->create({current_}); }
  void destroy_stream(Stream stream) override { locked(streams_)->destroy(stream); }
  void copy(Address to, Address from, size_t size, Stream stream) override;
  void copy_between_devices(Address to, int to_device, Address from, int from_device, size_t size,
                            Stream stream) override;
  void fill(Address start, size_t size, uint8_t value, Stream stream) override;
  void synchronize(Stream stream) override { locked(streams_)->synchronize(stream, here()); }
  bool is_idle(Stream stream) override { return fallible(streams_)->is_idle(stream, here()); }
  Event record_event(Stream stream) override { return fallible(streams_)->record_event(stream, here()); }
  void record_again(Event event, Stream stream) override {
    fallible(streams_)->record_again(event, stream, here());
  }
  Event record_device_event() override {
    return fallible(streams_)->record_device_event(current_, unseen_contexts_);
  }
  Event record_time(Stream stream) override;
  double seconds_between(Event start, Event end) override {
    return fallible(streams_)->seconds_between(start, end);
  }
  bool has_finished(Event event) override { return locked(streams_)->has_finished(event); }
  void wait_on_host(Event event) override { locked(streams_)->wait_on_host(event); }
  void wait_on_stream(Stream stream, Event event) override {
    fallible(streams_)->wait_on_stream(stream, here(), event);
  }
  void destroy_event(Event event) noexcept override { locked(streams_)->destroy_event(event); }
  uint64_t capture_id(Stream stream) override { return locked(streams_)->capture_id(stream, here()); }
  bool blocking_stream_is_capturing() override { return locked(streams_)->has_blocking_capture(here()); }
  void when_graph_is_gone(Stream capturing, std::function<void()> callback) override {
    fallible(streams_)->when_graph_is_gone(capturing, here(), std::move(callback));
  }

  // Controls for tests.
  struct Report {
    std::vector<std::string> violations;  // since the last report
    uint64_t host_waits, stream_waits, failures, hints;
    size_t mapped_bytes, address_bytes;
    // What work has cost so far, with no overlap, at an H200's speeds.
    uint64_t bus_bytes;
    double seconds;
    // And what the calls on pages have, at an H100's, but for making these bytes of host pages.
    double call_seconds;
    uint64_t host_bytes_made;
  };
  Report report();
  void set_current_device(int device);
  SimulatedMachine machine() { return locked(memory_)->machine; }
  // Before the first block, since pools ask only once.
  void set_machine(SimulatedMachine machine) { locked(memory_)->machine = machine; }
  // Contexts of the current device, beside its primary one, which is number 0.
  uint32_t create_context();
  void set_context(uint32_t number) { callers_context_ = {current_, number}; }
  void destroy_context(uint32_t number);
  // As a program makes one: in its current context.
  Stream create_own_stream(bool is_blocking);
  // Pinned slabs made from now on have another address for kernels, as on some real systems.
  void set_separate_device_addresses(bool separate) { separate_device_addresses_ = separate; }
  void set_concurrent_managed_access(bool present) { concurrent_managed_access_ = present; }
  void hold(Stream stream, bool held) { locked(streams_)->hold(stream, here(), held); }
  void finish_all() { locked(streams_)->finish_all(); }
  // Of the calls that can fail, lets `skipped` through and fails the next `count`.
  void fail_calls(uint64_t skipped, uint64_t count, bool as_out_of_memory);
  uint64_t failures() const { return failures_; }
  // While this is set, calls neither fail nor count towards a failure.
  void pause_failures(bool paused) { failures_are_paused_ = paused; }
  // Lets a test that fails the host's allocations spare those of the device.
  static bool is_in_call() { return Mutex::is_held_here; }
  std::vector<SimulatedMemory::Extent> extents(Address start, size_t size) {
    return locked(memory_)->locate(start, size, current_);
  }
  // Stands for a kernel that writes every byte of these arrays back as it was.
  void touch(const std::vector<std::pair<Address, size_t>>& arrays, double passes, Stream stream);
  void touch(Address start, size_t size, Stream stream) { touch({{start, size}}, 0, stream); }
  // A kernel that adds 1 to every `stride`th byte of some arrays of one size, and to their last. It goes over
  // them `passes` times, which only costs.
  struct Kernel {
    std::vector<Address> arrays{};
    Address table = 0;  // of more arrays, which ends with 0
    size_t size = 0, stride = 1;
    int passes = 1;
    std::vector<Address> stale{};  // arguments that it does not use

    std::vector<Address> arguments() const;
  };
  void launch(const Kernel& kernel, Stream stream);
  std::vector<Address> arguments_of_graph(uint64_t graph);
  void begin_capture(Stream stream) { locked(streams_)->begin_capture(stream, here()); }
  uint64_t end_capture(Stream stream) { return locked(streams_)->end_capture(stream, here()); }
  void launch_graph(uint64_t graph, Stream stream);
  void destroy_graph(uint64_t graph) { locked(streams_)->destroy_graph(graph); }

 private:
  struct Mutex : std::mutex {
    static inline thread_local bool is_held_here = false;
    void lock() {
      std::mutex::lock();
      is_held_here = true;
    }
    void unlock() {
      is_held_here = false;
      std::mutex::unlock();
    }
  };
  using Lock = std::unique_lock<Mutex>;

  [[noreturn]] static void refuse_slab_sharing() { refuse("the simulated device has no legacy IPC"); }
  // Whose default streams this thread means.
  static SimulatedStreams::Context here() {
    return callers_context_.device == current_ ? callers_context_ : SimulatedStreams::Context{current_};
  }
  Lock fallible_call();
  // A part of the device, which stays locked until the end of the statement.
  template <class Part>
  struct Locked {
    Lock lock;
    Part& part;
    Part* operator->() const { return &part; }
  };
  template <class Part>
  Locked<Part> locked(Part& part) {
    return {Lock(mutex_), part};
  }
  template <class Part>
  Locked<Part> fallible(Part& part) {
    return {fallible_call(), part};
  }
  void take_hint(Address start, size_t size);
  double seconds_of_work() const;
  void queue(Stream stream, SimulatedStreams::Work work);

  // Not inline, or the extension module would have its own.
  static constinit thread_local int current_;
  static constinit thread_local SimulatedStreams::Context callers_context_;

  const int devices_;
  Mutex mutex_;
  SimulatedMemory memory_;
  SimulatedStreams streams_;
  PagePlans plans_;
  uint64_t contexts_ = 0;               // a bit per device
  std::map<int, size_t> checkpointed_;  // by device
  std::set<PageHandle> host_pages_;
  uint32_t last_context_ = 0;
  std::set<uint32_t> unseen_contexts_;  // which the device's events don't cover
  uint64_t calls_until_failure_ = 0, failures_left_ = 0, hints_ = 0, host_bytes_made_ = 0;
  double bus_bytes_ = 0, card_bytes_ = 0;
  std::atomic<uint64_t> failures_ = 0;
  std::atomic<bool> separate_device_addresses_ = false, concurrent_managed_access_ = true;
  std::atomic<bool> failures_are_paused_ = false;
  vrampool_status failure_ = VRAMPOOL_DRIVER_ERROR;
};

}  // namespace vrampool::core
