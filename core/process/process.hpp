// What the whole process shares: the driver, the pools and the owners' names. It is never destroyed, since
// frees still arrive while a process exits.
#pragma once

#include <atomic>
#include <set>

#include "base/environment.hpp"
#include "mover/policies/pager.hpp"
#include "process/pressure.hpp"
#include "process/work_log.hpp"

namespace vrampool::core {

class Process {
 public:
  static constexpr int kMostDevices = environment::kMostDevices;

  Process();

  Owners owners;
  Pressure pressure{*this};
  Residency residency;
  Sleeper sleeper{residency};
  Pager pager{residency, sleeper};
  WorkLog work_log;
  // Set as the library loads, by the neighbours and the watch.
  static inline Appeal::Maker appeal_to_neighbours = nullptr;
  static inline void (*tell_of_new_pool)(Pool& pool) noexcept = nullptr;
  static inline std::string (*place_hooks)() = nullptr;  // returns what stood in the way
  static inline void (*prepare_for_checkpoint)() = nullptr;

  // Starts the watch on the driver's calls, if need be, and does not start CUDA. Returns why it is off, or
  // nothing. Opening the driver does this too, so the pool has no block from before the watch.
  std::string start_watch();
  bool is_watched() { return driver(), watch_obstacle_.empty(); }
  // The cause follows these words.
  void require_watch(const std::string& words = "");
  void require_watch_to_sleep();

  // Opens the driver on first use, and throws if there is none.
  Driver& driver();
  bool has_driver() const { return driver_.load(std::memory_order_acquire); }
  // From the environment, without opening the driver.
  bool is_simulated();
  void use_simulated_device();
  Captures& captures();
  // True in the child of a process that had opened the driver.
  bool is_forked() const { return forked_; }

  // Turns VRAMPOOL_CURRENT_DEVICE into a number, and refuses a device that does not exist.
  int resolve(int device);
  int current_device() {
    return has_one_device_.load(std::memory_order_relaxed) ? 0 : driver().current_device();
  }

  Pool& pool(Kind kind, int device) {
    if (Pool* pool = existing_pool(kind, device)) [[likely]]
      return *pool;
    return find_or_make(kind, device);
  }
  Pool* existing_pool(Kind kind, int device) const {
    if (static_cast<unsigned>(device) >= kMostDevices) return nullptr;
    return table_[static_cast<int>(kind)][device].load(std::memory_order_acquire);
  }

  // Until `visit` returns true.
  template <class Visit>
  bool any_pool(Visit visit) const {
    for (size_t index = 0; Pool* pool = pools_[index].load(std::memory_order_acquire); ++index)
      if (visit(*pool)) return true;
    return false;
  }

  template <class Visit>
  void for_each_pool(Visit visit) const {
    any_pool([&](Pool& pool) { return visit(pool), false; });
  }

  template <class Visit>
  void for_each_device_pool(Visit visit) const {
    for_each_pool([&](Pool& pool) { pool.setting().kind == Kind::device ? void(visit(pool)) : void(); });
  }

  // False if no pool has such a block. A forked child has nothing to free.
  [[gnu::always_inline]] bool free(Address start, StreamRef stream = kOwnStream) {
    for (size_t index = 0; Pool* pool = pools_[index].load(std::memory_order_acquire); ++index)
      if (pool->free(start, stream)) return true;
    return start == 0 || forked_ || forget_dead_block(start);
  }
  bool record_stream(Address address, StreamRef stream, Match match);
  struct Found {
    Pool* pool;
    Block block;
  };
  std::optional<Found> find(Address address, Match match);

  PointerInfo locate(Address address);
  DeviceMemory device_memory(int device);

  // A size or a percentage for every device pool, present and future. If one refuses, none changes.
  void limit_devices(const std::string& text);

  // The same, for their overflow.
  void overflow_devices(const std::string& text);
  // Set by the Python module. It is called under a pool's lock. Without it, warnings go to stderr.
  std::atomic<void (*)(const std::string& text)> warner = nullptr;

  // Set by the Python module, before it makes a block that may spill.
  std::atomic<bool> expects_spills = false;
  // Adds a region's name, if it is new. Does not start CUDA.
  RegionId region_named(const std::string& name);
  Sleeper::Stayed sleep(const SleepOrder& order);
  // For a process that sleeps. Returns why its context stays on the card, or nothing.
  std::string deepen_sleep();
  Backups backups();

  // Puts an empty pool in the place of one whose slabs have died. Its blocks may still be freed, once.
  void replace(Pool& dead);

  // Of every pool, present and future. A forked child has no observers.
  void add_observer(Observer& observer);
  void remove_observer(Observer& observer);
  // Set by the Python module.
  std::atomic<std::string (*)(bool may_take_gil)> line_finder = nullptr;

  bool capture_is_open();
  bool has_seen_a_capture() { return has_driver() && captures().seen_ever() > 0; }

 private:
  static constexpr int kKinds = 3;

  Pool& find_or_make(Kind kind, int device);
  [[gnu::cold]] bool forget_dead_block(Address start);
  PoolSetting setting_for(Kind kind, int device);
  void set_for_devices(std::optional<std::string>& for_new_pools, const std::string& text,
                       size_t (Pool::*get)(), void (Pool::*set)(size_t));
  void connect_peers(Pool& pool);
  static size_t reclaim(int device, size_t bytes, Cost dearest);
  static std::string find_line(bool may_take_gil);
  static void warn(const std::string& text);
  static void handle_forks();

  std::atomic<Pool*> pools_[kKinds * kMostDevices + 1] = {};  // oldest first
  std::atomic<Pool*> table_[kKinds][kMostDevices] = {};
  std::atomic<Driver*> driver_ = nullptr;
  std::atomic<bool> has_one_device_ = false;
  bool forked_ = false;
  std::mutex mutex_;
  std::unique_ptr<Captures> captures_;
  std::vector<Observer*> observers_;
  bool simulated_ = false;
  std::string watch_obstacle_;  // fixed once the driver is open
  std::optional<std::string> device_limit_, device_overflow_;
  std::vector<Pool*> dead_pools_;  // a loan may still point to one
  std::set<Address> dead_blocks_;
  std::atomic<bool> has_dead_blocks_ = false;
};

extern Process& process;

// For the length of a call that queues GPU work.
struct Work : WorkScope {
  Work() : WorkScope(process.residency, process.sleeper) {}
  explicit Work(std::initializer_list<Address> named) : Work() {
    process.pager.prepare_for([&](Names& names) { names.add_all(named); });
  }
};

// Names a pool rather than points to it, because a forked child must not reach its parent's.
struct PoolName {
  Kind kind;
  int device;
  Pool* operator->() const { return &process.pool(kind, device); }
};

[[noreturn, gnu::cold]] void unknown_pointer(Address address);

}  // namespace vrampool::core
