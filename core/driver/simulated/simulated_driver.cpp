#include "driver/simulated/simulated_driver.hpp"

#include <cstring>
#include <utility>

namespace vrampool::core {
namespace {

constexpr double kBusSpeed = 50e9, kCardSpeed = 4000e9;  // bytes a second

thread_local int open_scopes = 0;
thread_local bool is_probing = false;

}  // namespace

constinit thread_local int SimulatedDriver::current_ = 0;
constinit thread_local SimulatedStreams::Context SimulatedDriver::callers_context_{0};

auto SimulatedDriver::fallible_call() -> Lock {
  if (is_probing) return Lock(mutex_);  // a failure there would change the kind of pool under the test
  Doorway::Passage passage;
  if (open_scopes == 0) throw Error(VRAMPOOL_DRIVER_ERROR, "the simulated device was called with no context");
  Lock lock(mutex_);
  if (failures_are_paused_) return lock;
  if (calls_until_failure_ > 0) {
    --calls_until_failure_;
  } else if (failures_left_ > 0) {
    --failures_left_;
    ++failures_;
    throw Error(failure_, "the simulated device was told to fail this call");
  }
  return lock;
}

bool SimulatedDriver::has_context(int device) {
  Lock lock(mutex_);
  return contexts_ >> device & 1;
}

uint32_t SimulatedDriver::notice_context() {
  if (callers_context_.number == 0) return 0;
  Lock lock(mutex_);
  unseen_contexts_.erase(callers_context_.number);
  return callers_context_.number;
}

const PagePlan& SimulatedDriver::plan_pages(int device, size_t page_size) {
  return plans_.of(*this, device, [&] {
    is_probing = true;
    Finally end_probe{[] { is_probing = false; }};
    return probe_pages(*this, device, page_size, machine().advertised, [&](PageTraits traits) {
      return locked(memory_)->create_page(device, page_size, traits);
    });
  });
}

uint64_t SimulatedDriver::stream_id(Stream stream) {
  Doorway::Passage passage;
  Lock lock(mutex_);
  uint64_t id = streams_.id(stream, here());
  unseen_contexts_.erase(streams_.context_of(stream, here()).number);
  return id;
}

bool SimulatedDriver::is_capturing(Stream stream) {
  Doorway::Passage passage;
  Lock lock(mutex_);
  return streams_.is_capturing(stream, here());
}

void SimulatedDriver::checkpoint() {
  Lock lock(mutex_);
  if (!memory_.machine.has_checkpoints) refuse("the simulated device has no checkpoints");
  for (int device = 0; device < devices_; ++device)
    memory_.card(device).give_back(checkpointed_[device] = memory_.card(device).own());
}

// As the real one, it can't do so for a process with host pages.
void SimulatedDriver::restore(bool (*wait_for_room)()) {
  if (Lock lock(mutex_); !host_pages_.empty()) refuse("the simulated device can't restore host pages");
  for (auto [device, bytes] : checkpointed_)
    while (!locked(memory_)->card(device).take(bytes))
      if (!wait_for_room()) throw Error(VRAMPOOL_OUT_OF_MEMORY, "the simulated device is out of memory");
}

int SimulatedDriver::enter(int device) {
  Doorway::Passage passage;
  Lock lock(mutex_);
  if (size_t bytes = contexts_ >> device & 1 ? 0 : memory_.machine.context_bytes)
    if (!memory_.card(device).take(bytes))
      throw Error(VRAMPOOL_OUT_OF_MEMORY, "the simulated device has no room for a context");
  contexts_ |= uint64_t{1} << device;
  unseen_contexts_.erase(callers_context_.number);
  ++open_scopes;
  return std::exchange(current_, device);
}

void SimulatedDriver::leave(int token) noexcept {
  --open_scopes;
  current_ = token;
}

DeviceMemory SimulatedDriver::memory() {
  Lock lock(mutex_);
  DeviceMemory memory = memory_.memory(current_);
  if (memory_.machine.page_cache == 0) return memory;
  DeviceMemory reported{memory.free - std::min(memory.free, memory_.machine.page_cache), memory.total};
  // The system's own estimate leaves out a part of what it can drop.
  return reported.with_page_cache(memory.free - (memory.free - reported.free) / 4);
}

Address SimulatedDriver::reserve_addresses(size_t size, size_t alignment) {
  Lock lock = fallible_call();
  if (size_t most = memory_.machine.addresses; most != SIZE_MAX && memory_.address_bytes() + size > most)
    throw Error(VRAMPOOL_OUT_OF_MEMORY, "the simulated device is out of addresses");
  return memory_.reserve_addresses(size, alignment);
}

PageHandle SimulatedDriver::create_page(int device, size_t size) {
  PageTraits traits = plan_pages(device, size).traits;
  return fallible(memory_)->create_page(device, size, traits);
}

PageHandle SimulatedDriver::create_host_page(int, size_t size) {
  Lock lock = fallible_call();
  host_bytes_made_ += size;
  return *host_pages_.insert(memory_.create_page(SimulatedMemory::kUncharged, size)).first;
}

void SimulatedDriver::release_page(PageHandle page) {
  Lock lock = fallible_call();
  memory_.release_page(page);
  host_pages_.erase(page);
}

void SimulatedDriver::unmap(Address start, size_t size) {
  Lock lock = fallible_call();
  streams_.forbid(start, size);
  memory_.unmap(start, size);
}

Address SimulatedDriver::allocate_slab(Kind kind, size_t size) {
  return fallible(memory_)->allocate_slab(kind, current_, size,
                                          kind == Kind::pinned && separate_device_addresses_);
}

void SimulatedDriver::free_slab(Kind, Address start, size_t size) {
  Lock lock = fallible_call();
  if (Event event = streams_.record_device_event(current_, unseen_contexts_)) {
    streams_.wait_on_host(event);
    streams_.destroy_event(event);
  }
  streams_.forbid(start, size);
  memory_.free_slab(start, size);
}

void SimulatedDriver::take_hint(Address start, size_t size) {
  Lock lock = fallible_call();
  if (!concurrent_managed_access_ || size == 0 || memory_.info(start).kind != Kind::managed)
    throw Error(VRAMPOOL_DRIVER_ERROR, "the simulated device refused a hint");
  ++hints_;
}

void SimulatedDriver::after_fork(bool in_child) {
  if (in_child) memory_.detach_from_file();
  mutex_.unlock();
}

void SimulatedDriver::queue(Stream stream, SimulatedStreams::Work work) {
  int device = streams_.context_of(stream, here()).device;
  for (auto& access : work.accesses) access.extents = memory_.locate(access.start, access.size, device);
  if (!streams_.is_capturing(stream, here())) {
    size_t on_card = 0, elsewhere = 0;
    for (const auto& access : work.accesses) {
      size_t bytes = memory_.bytes_on_card(access.start, access.size);
      on_card += bytes, elsewhere += access.size - bytes;
    }
    card_bytes_ += static_cast<double>(on_card) * work.passes;
    bus_bytes_ += static_cast<double>(elsewhere) * work.passes;
  }
  streams_.queue(stream, here(), std::move(work));
}

// Like the real driver, it is done with pageable memory when it returns.
void SimulatedDriver::copy(Address to, Address from, size_t size, Stream stream) {
  Lock lock = fallible_call();
  auto* destination = reinterpret_cast<char*>(to);
  const auto* source = reinterpret_cast<const char*>(from);
  if (!memory_.info(from).kind) {
    auto staged = std::make_shared<std::vector<char>>(source, source + size);
    queue(stream, {[=] { std::memcpy(destination, staged->data(), size); },
                   {{to, size, true, {}}, {from, size, false, {}}},
                   {to}});
  } else {
    queue(stream, {[=, this] { memory_.copy(to, from, size); },
                   {{to, size, true, {}}, {from, size, false, {}}},
                   {to, from}});
  }
  if (!memory_.info(to).kind) streams_.synchronize(stream, here());
}

void SimulatedDriver::copy_between_devices(Address to, int to_device, Address from, int from_device,
                                           size_t size, Stream stream) {
  Lock lock = fallible_call();
  streams_.queue(stream, here(),
                 {[=] { std::memmove(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size); },
                  {{to, size, true, memory_.locate(to, size, to_device)},
                   {from, size, false, memory_.locate(from, size, from_device)}}});
}

// Stands for a kernel.
void SimulatedDriver::fill(Address start, size_t size, uint8_t value, Stream stream) {
  Lock lock(mutex_);
  if (memory_.info(start).for_kernels != start)
    throw Error(VRAMPOOL_DRIVER_ERROR, "the simulated device refused an address that is not for kernels");
  queue(stream, {[=, this] { memory_.fill(start, size, value); }, {{start, size, true, {}}}, {start}});
}

Event SimulatedDriver::record_time(Stream stream) {
  Lock lock = fallible_call();
  return streams_.record_event(stream, here(), seconds_of_work());
}

double SimulatedDriver::seconds_of_work() const { return bus_bytes_ / kBusSpeed + card_bytes_ / kCardSpeed; }

}  // namespace vrampool::core
