#include "process/process.hpp"

#include <pthread.h>

#include <cstdio>

#include "base/environment.hpp"
#include "base/host.hpp"
#include "driver/simulated/simulated_driver.hpp"

namespace vrampool::core {

Process& process = *new Process;

Process::Process() {
  auto send_back_roused = [this](const Demand& demand) {
    Pool* pool = existing_pool(Kind::device, demand.device);
    return pool && pool->has_been_off_card() &&
           sleeper.send_back_roused(demand.device, demand.bytes, backups());
  };
  pressure.add({Cost::idle_variable, send_back_roused});
  residency.pinned_room = [this] {
    Pool* pinned = existing_pool(Kind::pinned, 0);
    if (!pinned) return environment::pinned_limit(host::total_memory());
    return pinned->limit() - pinned->with_ledger([](Ledger& ledger) { return ledger.in_use; });
  };
  // It heeds only Ctrl-C. Running Python's handlers would take the GIL, whose holder may be waiting for a
  // lock of the caller's.
  Doorway::await_opening = [] { process.sleeper.checkpoint.restore(Clock::time_point::max(), nullptr); };
  pager.notices.warn = warn;
  sleeper.owner_of_wakes = [] { return process.owners.named("wake"); };
}

void unknown_pointer(Address address) {
  throw Error(
      VRAMPOOL_UNKNOWN_POINTER,
      format_address(address) + " is not a live block of vrampool: it was freed already, or never ours");
}

bool Process::is_simulated() {
  std::lock_guard lock(mutex_);
  if (Driver* driver = driver_) return dynamic_cast<SimulatedDriver*>(driver);
  return simulated_ || environment::wants_simulated_device();
}

void Process::use_simulated_device() {
  if (has_driver() && !is_simulated()) refuse("the GPU is in use already");
  std::lock_guard lock(mutex_);
  simulated_ = true;
}

Driver& Process::driver() {
  if (Driver* driver = driver_.load(std::memory_order_acquire)) [[likely]]
    return *driver;
  if (forked_)
    throw Error(VRAMPOOL_DRIVER_ERROR,
                "this process was forked after its parent began to use the GPU, so it can't use it. Start it "
                "with the 'spawn' or 'forkserver' method");
  handle_forks();
  std::string obstacle = start_watch();
  std::lock_guard lock(mutex_);
  if (!driver_) {
    watch_obstacle_ = obstacle;
    std::unique_ptr<Driver> driver = simulated_ || environment::wants_simulated_device()
                                         ? std::make_unique<SimulatedDriver>(environment::simulated_devices(),
                                                                             environment::simulated_memory(),
                                                                             environment::simulated_cards())
                                         : open_cuda_driver(watch_obstacle_);
    captures_ = std::make_unique<Captures>(*driver);
    has_one_device_ = driver->device_count() == 1;
    driver_ = driver.release();
  }
  return *driver_;
}

std::string Process::start_watch() {
  if (has_driver()) return watch_obstacle_;
  bool has_hooks = !is_simulated();  // the simulated device reports its calls by itself
  // With no lock held, since under `vrampool run` the loading of the driver leads back here.
  if (has_hooks) check_cuda_driver();
  if (!environment::allows_watch()) return "VRAMPOOL_INTERCEPT=0 is set";
  std::string obstacle = has_hooks ? place_hooks() : "";
  if (static std::atomic<bool> has_warned = false; !obstacle.empty() && !has_warned.exchange(true))
    warn("the watch can't start, so the pool can't sleep, and serves only libraries with a hook: " +
         obstacle);
  return obstacle;
}

void Process::require_watch(const std::string& words) {
  if (std::string obstacle = start_watch(); !obstacle.empty())
    throw Error(VRAMPOOL_DRIVER_ERROR, words + obstacle);
}

void Process::require_watch_to_sleep() {
  require_watch("can't sleep, since only the watch could wake it for its next work: ");
}

// The child forgets the pools without touching them: another thread may have been in the middle of a call.
void Process::handle_forks() {
  auto before = [] {
    process.mutex_.lock();
    if (Driver* driver = process.driver_) driver->before_fork();
  };
  auto in_parent = [] {
    if (Driver* driver = process.driver_) driver->after_fork(false);
    process.mutex_.unlock();
  };
  auto in_child = [] {
    if (Driver* driver = process.driver_.exchange(nullptr)) {
      driver->after_fork(true);
      process.forked_ = true;
    }
    process.observers_.clear();
    process.residency.forget_parent();
    Doorway::forget_parent();
    for (auto& pool : process.pools_) pool = nullptr;
    for (auto& pools_of_kind : process.table_)
      for (auto& pool : pools_of_kind) pool = nullptr;
    process.mutex_.unlock();
  };
  static std::once_flag once;
  std::call_once(once, [&] { pthread_atfork(before, in_parent, in_child); });
}

Captures& Process::captures() {
  driver();
  return *captures_;
}

int Process::resolve(int device) {
  if (device == VRAMPOOL_CURRENT_DEVICE) return driver().current_device();
  int count = std::min(driver().device_count(), kMostDevices);
  if (device < 0 || device >= count)
    refuse("there is no device " + std::to_string(device) + ": the devices are 0 to " +
           std::to_string(count - 1));
  return device;
}

Pool& Process::find_or_make(Kind kind, int device) {
  device = resolve(device);
  if (Pool* pool = existing_pool(kind, device)) return *pool;

  std::unique_lock lock(mutex_);
  auto& row = table_[static_cast<int>(kind)];
  if (Pool* pool = row[device]) return *pool;
  PoolSetting setting = setting_for(kind, device);
  if (kind == Kind::device && environment::neighbours_folder()) setting.appeal = appeal_to_neighbours;
  setting.is_watched = is_watched();
  setting.name_leftovers = Pressure::name_leftovers;
  auto fresh = std::make_unique<Pool>(setting);
  if (kind == Kind::device) {
    size_t capacity = fresh->setting().capacity;
    size_t overflow =
        device_overflow_ ? parse_size(*device_overflow_, capacity) : environment::overflow(capacity);
    if (overflow > 0) fresh->set_overflow_limit(overflow);
  }
  Pool* pool = fresh.release();
  if (kind == Kind::device) residency.add(*pool);
  for (Observer* observer : observers_) pool->add_observer(*observer);
  *std::ranges::find(pools_, nullptr, [](const auto& entry) { return entry.load(); }) = pool;
  if (kind == Kind::pinned)
    std::fill_n(row, std::min(driver().device_count(), kMostDevices), pool);
  else
    row[device] = pool;
  lock.unlock();
  if (kind == Kind::device) connect_peers(*pool);
  tell_of_new_pool(*pool);
  return *pool;
}

void Process::replace(Pool& dead) {
  PoolSetting setting = dead.setting();
  setting.limit = dead.limit();
  std::lock_guard lock(mutex_);
  auto* fresh = new Pool(setting);
  for (size_t owner = 0; owner < owners.count(); ++owner) {
    for (Block block : dead.blocks_of(static_cast<Owner>(owner))) dead_blocks_.insert(block.start);
    size_t limit = dead.with_ledger([&](Ledger& ledger) { return ledger.by_owner[owner].limit; });
    fresh->with_ledger([&](Ledger& ledger) { ledger.by_owner[owner].limit = limit; });
  }
  has_dead_blocks_ = true;
  if (setting.is_device_memory()) residency.add(*fresh);
  for (Observer* observer : observers_) dead.remove_observer(*observer), fresh->add_observer(*observer);
  auto swap = [&](std::atomic<Pool*>& entry) { entry == &dead ? void(entry = fresh) : void(); };
  std::ranges::for_each(pools_, swap);
  std::ranges::for_each(table_[static_cast<int>(setting.kind)], swap);
  dead_pools_.push_back(&dead);
}

bool Process::forget_dead_block(Address start) {
  return has_dead_blocks_ && (void(std::lock_guard(mutex_)), dead_blocks_.erase(start));
}

PoolSetting Process::setting_for(Kind kind, int device) {
  Driver& driver = *driver_;
  size_t capacity = kind == Kind::pinned ? host::total_memory() : driver.total_memory(device);
  size_t limit = kNoLimit;
  if (kind == Kind::pinned) limit = environment::pinned_limit(capacity);
  if (kind == Kind::device)
    limit = device_limit_ ? parse_size(*device_limit_, capacity) : environment::device_limit(capacity);
  bool maps_pages =
      !environment::wants_slabs() && kind == Kind::device && driver.can_map_pages(device, kPageSize);
  return {driver,
          *captures_,
          owners,
          kind,
          device,
          maps_pages,
          capacity,
          limit,
          reclaim,
          find_line,
          environment::wants_guards(),
          {},
          &pager};
}

// Enabling peer access does not cover mapped pages, and may have come before the watch. So the devices that
// one process uses are opened to each other.
void Process::connect_peers(Pool& pool) {
  // There may be too many peers. Nobody has asked for the access yet, so nobody is told.
  auto open = [&](Pool& memory, int reader) {
    ignoring_failure([&] {
      if (driver().can_reach(reader, memory.setting().device)) memory.open_to(reader);
    });
  };
  int own = pool.setting().device;
  for (int device = 0; device < std::min(driver().device_count(), kMostDevices); ++device) {
    if (device == own) continue;
    Pool* other = existing_pool(Kind::device, device);
    if (other) open(*other, own);
    if (other || driver().has_context(device)) open(pool, device);
  }
}

bool Process::record_stream(Address address, StreamRef stream, Match match) {
  auto record = [&](Match how) {
    return any_pool([&](Pool& pool) { return pool.record_stream(address, stream, how); });
  };
  return record(Match::start) || (match == Match::inside && record(match));
}

auto Process::find(Address address, Match match) -> std::optional<Found> {
  std::optional<Found> found;
  auto search = [&](Match how) {
    return any_pool([&](Pool& pool) {
      if (auto block = pool.block_at(address, how)) found = {&pool, *block};
      return found.has_value();
    });
  };
  if (!search(Match::start) && match == Match::inside) search(match);
  return found;
}

PointerInfo Process::locate(Address address) {
  DeviceScope scope(driver(), device_in_use(driver()));
  PointerInfo info = driver().locate(address);
  // The driver takes overflow for pinned memory, and a page that sleeps for the host's own.
  if (info.kind != Kind::device)
    for_each_device_pool([&](Pool& pool) {
      if (auto block = pool.has_been_off_card() ? pool.block_at(address, Match::inside) : std::nullopt)
        info = {Kind::device, pool.setting().device, address, block->start};
    });
  return info;
}

DeviceMemory Process::device_memory(int device) {
  DeviceScope scope(driver(), resolve(device));
  return driver().memory();
}

void Process::set_for_devices(std::optional<std::string>& for_new_pools, const std::string& text,
                              size_t (Pool::*get)(), void (Pool::*set)(size_t)) {
  std::optional<std::string> before = (void(std::lock_guard(mutex_)), std::exchange(for_new_pools, text));
  std::vector<std::pair<Pool*, size_t>> changed;
  try {
    for_each_device_pool([&](Pool& pool) {
      changed.emplace_back(&pool, (pool.*get)());
      (pool.*set)(parse_size(text, pool.setting().capacity));
    });
  } catch (...) {
    (void(std::lock_guard(mutex_)), for_new_pools = before);
    for (auto [pool, bytes] : changed) (pool->*set)(bytes);
    throw;
  }
}

void Process::limit_devices(const std::string& text) {
  parse_size(text, 0);
  set_for_devices(device_limit_, text, &Pool::limit, &Pool::set_limit);
}

void Process::overflow_devices(const std::string& text) {
  Pool::check_overflow(parse_size(text, 0));
  set_for_devices(device_overflow_, text, &Pool::overflow_limit, &Pool::set_overflow_limit);
}

void Process::warn(const std::string& text) {
  if (auto* warner = process.warner.load()) return warner(text);
  std::fprintf(stderr, "vrampool: %s\n", text.c_str());
}

RegionId Process::region_named(const std::string& name) {
  handle_forks();
  std::lock_guard lock(mutex_);
  return regions::named(name);
}

Sleeper::Stayed Process::sleep(const SleepOrder& order) {
  after(order.timeout);       // which refuses a bad one
  if (is_forked()) driver();  // which says why not
  require_watch_to_sleep();
  if (order.regions.empty() && !residency.is_asleep())
    pressure.reclaim({Demand::kEveryDevice, Demand::kEverything, Cost::cache, true, true});
  return residency.first_pool() ? sleeper.sleep(order, backups()) : Sleeper::Stayed();
}

std::string Process::deepen_sleep() try {
  if (!residency.first_pool() || sleeper.checkpoint.is_taken()) return "";
  if (!is_simulated()) prepare_for_checkpoint();
  return sleeper.checkpoint.take(backups()), "";
} catch (const std::exception& error) {
  return error.what();
}

Backups Process::backups() {
  constexpr size_t kPinningThreads = 4;
  return {pool(Kind::pinned, 0), owners.named("sleep"), kPinningThreads, environment::swap_folder()};
}

size_t Process::reclaim(int device, size_t bytes, Cost dearest) {
  process.captures().await_those_of_other_threads();
  return process.pressure.reclaim({device, bytes, dearest, true});
}

void Process::add_observer(Observer& observer) {
  handle_forks();
  std::lock_guard lock(mutex_);
  observers_.push_back(&observer);
  for_each_pool([&](Pool& pool) { pool.add_observer(observer); });
}

void Process::remove_observer(Observer& observer) {
  std::lock_guard lock(mutex_);
  std::erase(observers_, &observer);
  for_each_pool([&](Pool& pool) { pool.remove_observer(observer); });
}

std::string Process::find_line(bool may_take_gil) {
  auto* finder = process.line_finder.load();
  return finder ? finder(may_take_gil) : "";
}

bool Process::capture_is_open() {
  if (!has_driver()) return false;
  int device = device_in_use(driver());
  if (!driver().has_context(device)) return false;
  DeviceScope scope(driver(), device);
  return !captures().unless_open([] {});
}

}  // namespace vrampool::core
