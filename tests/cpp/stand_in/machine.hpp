// The state of a stand-in for libcuda.so.1, over the simulated device's memory and streams. Bad input gets
// the driver's result code. What would crash a real driver, or give wrong bytes, ends the process.
#pragma once

// What is exported under a call's symbol is only its entry: see entry_points.cpp.
#define PRAGMA(text) _Pragma(#text)
#define CALL(name, since, symbol) PRAGMA(redefine_extname symbol behind_##symbol)
#define PER_THREAD CALL
#include "calls.inc"

// The header then declares each call under every name that the driver exports.
#define __CUDA_API_VERSION_INTERNAL
#define __CUDA_API_PUSH_VISIBILITY_DEFAULT
#include <cuda.h>

#include <atomic>
#include <list>
#include <mutex>

#include "base/sizes.hpp"
#include "driver/simulated/simulated_streams.hpp"

namespace stand_in {

namespace core = vrampool::core;
using core::Address;
using core::kMiB;
using Work = core::SimulatedStreams::Work;

constexpr size_t kGranule = 2 * kMiB;

[[noreturn]] void misuse(const std::string& what);

inline void require(bool holds, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!holds) throw otherwise;
}

// Like the driver, it hands out the handle that died last.
template <class Handle, class Object>
class Handles {
 public:
  Handles(const char* noun, uintptr_t first) : noun_(noun), next_(first) {}

  Handle add(Object object) {
    auto handle = dead_.empty() ? reinterpret_cast<Handle>(next_ += 16) : dead_.back();
    if (!dead_.empty()) dead_.pop_back();
    live_.emplace(handle, std::move(object));
    return handle;
  }
  Object& operator[](Handle handle) {
    require(handle, CUDA_ERROR_INVALID_HANDLE);
    if (!live_.contains(handle)) misuse(std::string("a call on a dead ") + noun_);
    return live_.at(handle);
  }
  void remove(Handle handle) {
    (*this)[handle];
    live_.erase(handle);
    dead_.push_back(handle);
  }
  template <class Test>
  void remove_if(Test test) {
    std::erase_if(live_, [&](auto& entry) { return test(entry.second) && dead_.emplace_back(entry.first); });
  }
  auto begin() { return live_.begin(); }
  auto end() { return live_.end(); }

 private:
  const char* noun_;
  uintptr_t next_;
  std::map<Handle, Object> live_;
  std::vector<Handle> dead_;
};

// What the driver tells of a kernel, a copy or a fill in a graph.
struct Node {
  CUgraphNodeType type;
  std::array<uint64_t, 4> values;  // its arguments, or its target and its source
  CUfunction function = nullptr;
  std::array<void*, 4> pointers{};
  CUgraph graph = nullptr;  // only in a clone
  size_t place = 0;         // among its graph's `nodes`
};

struct Graph {
  std::list<Node> described;
  std::vector<std::function<Work()>> nodes;
  std::vector<std::shared_ptr<void>> kept;  // its user objects and its memory
  std::set<size_t> disabled;
};

struct Capture {
  uint64_t id;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  uint64_t origin;  // the stream that began it
  CUgraph graph;
  bool is_invalidated = false, has_ended = false;
};

struct Context;
struct Stream {
  uint64_t id;  // also its handle on the simulated device
  Context* context;
  bool is_blocking = true;
  std::shared_ptr<Capture> capture{};
};

struct Context {
  int device = 0;
  bool is_primary = false;
  int id = 0;  // 0 while it is destroyed, or not yet started
  unsigned flags = 0;
  int retained = 0;
  int times_current = 0;
  Stream legacy{};
  std::map<uint64_t, Stream> per_thread{};
  size_t local_bytes = 0;                 // for each thread of a kernel
  std::vector<core::PageHandle> costs{};  // the memory that it takes for itself
};

struct Event {
  Context* context;
  core::Event recording = 0;
  std::shared_ptr<Capture> capture{};
  double nanoseconds = 0;
};

struct Module {
  Context* context;
  size_t local_bytes;
  core::PageHandle cost;
};

struct MemoryPool {
  int device;
  uint64_t used = 0, reserved = 0, peak_used = 0, peak_reserved = 0, threshold = 0;
};

struct Allocation {
  enum class Type { plain, host, registered, stream_ordered, of_graph, opened };
  Type type;
  size_t size;
  int device;
  Context* context = nullptr;  // whose end frees it
  CUmemoryPool pool = nullptr;
  uint64_t id = 0;
  core::Event freed_at = 0;  // for one that its memory pool still holds
  int times_opened = 0;
  int exported = -1;  // a descriptor

  bool is_on_host() const { return type == Type::host || type == Type::registered; }
  size_t footprint() const { return core::round_up(size, kGranule); }
};

struct Page {
  CUmemAllocationProp properties;
  size_t size;  // 0 until an imported page is first mapped
  core::PageHandle simulated;
  int references = 1;  // handles and mappings
  int descriptor = -1;
};

struct Mapping {
  size_t size;
  CUmemGenericAllocationHandle page;
  uint64_t id;
};

// A slow kernel. It ends when the host opens its gate, waits for it, or has asked about it many times.
struct Delay {
  core::Event end;
  const volatile uint32_t* gate;
  int polls_left = 1000;
};

struct Device {
  Context* primary;
  CUmemoryPool default_pool, current_pool;
};

struct Machine {
  double nanoseconds = 0;  // of all copies and kernels so far
  Machine(int device_count, size_t bytes_each);

  std::mutex mutex;
  core::SimulatedMemory memory;
  core::SimulatedStreams queues;
  uint64_t serial = 1000;

  std::vector<Device> devices;
  std::list<Context> contexts;  // kept, so that a dangling handle can be told
  Handles<CUstream, Stream> streams{"stream", 0x5100'0000'0000};
  Handles<CUevent, Event> events{"event", 0x5200'0000'0000};
  Handles<CUgraph, Graph> graphs{"graph", 0x5300'0000'0000};
  Handles<CUgraphExec, Graph> executables{"executable graph", 0x5400'0000'0000};
  Handles<CUuserObject, std::shared_ptr<void>> user_objects{"user object", 0x5500'0000'0000};
  Handles<CUmodule, Module> modules{"module", 0x5600'0000'0000};
  Handles<CUmemoryPool, MemoryPool> pools{"memory pool", 0x5700'0000'0000};
  std::map<Address, Allocation> allocations;
  std::map<CUmemGenericAllocationHandle, Page> pages;
  std::map<Address, Mapping> mappings;
  std::map<Address, size_t> reservations;
  std::vector<std::shared_ptr<Capture>> captures;  // the open ones
  std::vector<Delay> delays;
  std::vector<std::function<void()>> callbacks;  // to run once the lock is free
};
extern Machine* machine;

// Runs the body of a call under the lock. It fails by throwing its result.
CUresult call(const std::function<void()>& body);

template <class T>
T& output(T* pointer) {
  require(pointer);
  return *pointer;
}

// The entry of a map by address that covers this one, or null.
template <class Map>
auto* covering(Map& map, Address address) {
  auto next = map.upper_bound(address);
  bool is_inside = next != map.begin() && address - std::prev(next)->first < std::prev(next)->second.size;
  return is_inside ? &*std::prev(next) : nullptr;
}

// devices.cpp
Device& device_at(CUdevice device);

// contexts.cpp
Context& current_context();
Context& live_context(CUcontext handle);
inline CUcontext handle_of(Context* context) { return reinterpret_cast<CUcontext>(context); }

// streams.cpp
Stream& stream_of(CUstream handle);
inline CUstream per_thread(CUstream handle) { return handle ? handle : CU_STREAM_PER_THREAD; }
// To the simulated streams each context is a device, so that a device's event covers just one.
inline core::SimulatedStreams::Context place_of(const Stream& stream) { return {stream.context->id}; }
core::Event record(Stream& stream);
// The work is described when it is launched, since a graph's memory must be mapped only then.
void submit(Stream& stream, const std::function<Work()>& describe);
void finish(Stream& stream);
void finish(Context& context);

// captures.cpp
// For the calls that the driver calls potentially unsafe.
void forbid_by_capture_mode();
// For those that no mode allows while these streams are capturing.
void forbid_while_capturing(const std::function<bool(const Stream&)>& is_concerned);
// Null if the stream is not capturing.
Graph* graph_being_captured(Stream& stream);

// allocations.cpp
Address allocate(Allocation allocation);
void release(Address start);

// memory_pools.cpp
void free_in_order(Address start, Stream& stream);
void trim_pools_to_thresholds();

}  // namespace stand_in
