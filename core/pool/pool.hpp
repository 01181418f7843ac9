// One kind of memory on one device: the policy, the lock and the counters.
// pool.cpp serves from what is at hand, pool_shortage.cpp finds room, pool_control.cpp sizes and reports,
// and pool_watching.cpp serves with observers or guards.
#pragma once

#include <optional>

#include "base/spin_lock.hpp"
#include "observe/guards.hpp"
#include "observe/ledger.hpp"
#include "order/fences.hpp"
#include "order/lanes.hpp"
#include "space/block_table.hpp"
#include "supply/supply.hpp"

namespace vrampool::core {

// Runs a wait for the GPU on a caller's behalf, so that Python can let other threads run meanwhile.
using WaitWrapper = void (*)(const std::function<void()>& wait);

struct Request {
  size_t size;
  StreamRef stream;
  Owner owner;
  WaitWrapper wrap_wait = nullptr;
  bool may_take_gil = false;  // to find its line of Python
};

struct Statistics {
  size_t reserved, in_use, pending, peak_reserved, peak_in_use;
  uint64_t driver_calls;
  std::vector<std::pair<std::string, size_t>> by_owner;
};

struct Block {
  Address start;
  size_t size;
};

// A block's start is found in constant time. An address inside one costs a pass over the live blocks.
enum class Match { start, inside };

class Pool {
 public:
  struct Setting {
    Driver& driver;
    Captures& captures;
    const Owners& owners;
    Kind kind;
    int device;
    bool maps_pages;
    size_t capacity;  // of the device, or of the host
    size_t limit;
    void (*relieve)();  // asks libraries to free what they can; runs outside the lock
    std::string (*find_line)(
        bool may_take_gil);  // the calling thread's line of Python; runs outside the lock
    bool has_guards;
  };

  explicit Pool(const Setting& setting);

  const Setting& setting() const { return setting_; }

  // A size of 0 gives 0.
  Address allocate(const Request& request);
  // False if no live block starts here.
  bool free(Address start, StreamRef stream = kOwnStream);
  // For a stream that is `none`: any stream may use the block. False if the address is in no live block.
  bool record_stream(Address address, StreamRef stream, Match match);
  std::optional<Block> block_at(Address address, Match match);
  std::vector<Block> blocks_of(Owner owner);

  // Keeps the block at this address from reuse, even once it is freed, until the loan ends.
  std::optional<Block> begin_loan(Address inside);
  void end_loan(Address start);

  void add_observer(Observer& observer);
  void remove_observer(Observer& observer);

  void reserve(size_t bytes);
  size_t limit();
  void set_limit(size_t bytes);
  enum class Trim {
    all,               // and forget the floor
    to_floor,          // a library's empty_cache
    to_floor_no_wait,  // only what has finished
  };
  void trim(Trim how);
  // Lets a peer's kernels reach present and future blocks.
  void open_to(int device);
  // Starts freed memory on its way to being clean, ahead of a capture that will forbid fences.
  void fence_ahead();

  // Fences first, so that `pending` is what is really unfinished.
  Statistics statistics();
  uint64_t driver_calls() {
    Lock lock(lock_);
    return counted_.calls();
  }
  // Runs under the lock.
  template <class Action>
  auto with_ledger(Action action) {
    Lock lock(lock_);
    return action(ledger_);
  }

 private:
  using Lock = std::unique_lock<SpinLock>;

  struct Sighting {
    StreamKey key = 0;  // 0 if the stream is none that this pool can order by
    bool is_capturing = false;
  };

  static constexpr size_t kLargestRequest = kSizeBound / 2;
  // Early fences start this many requests apart, and drift apart while the pool has no need of them.
  static constexpr uint64_t kShortestFenceGap = 16, kLongestFenceGap = 1 << 16;

  bool is_device_memory() const { return setting_.kind == Kind::device; }
  bool is_capturing(StreamRef stream) const {
    return stream.is_named() && stream.handle > kLegacyStream && driver_.is_capturing(stream.handle);
  }
  // A range holds a block and, in debug mode, a guard on each side.
  size_t range_size(const Request& request) const { return round_up(request.size, kAlignment) + 2 * guard_; }
  Block as_seen(const Range* block) const { return {block->start + guard_, block->size - 2 * guard_}; }
  bool owner_may_take(const Request& request) const {
    return ledger_.allows(request.owner, round_up(request.size, kAlignment));
  }
  Lane& lane_for(StreamKey key) { return key == current_key_ ? *current_lane_ : switch_lane(key); }
  Lane& source_for(Lane& lane) { return lane.stream ? lane : space_.clean; }
  void retire_recent() {
    if (Range* block = std::exchange(recent_, nullptr)) put_back(block, *block->lane);
  }

  // pool_fast_path.hpp
  Address serve(Lock& lock, const Request& request, Lane& lane);

  // pool.cpp
  bool free_carefully(Address start, StreamRef stream, bool has_looked_for_captures = false);
  Range* place(Lock& lock, Request request, Lane& lane);
  Range* take_at_hand(size_t size, Lane& source);
  Range* page_at_hand(Lane& lane);
  Lane& switch_lane(StreamKey key);
  Sighting observe(StreamRef stream);
  Sighting observe_capturing(StreamRef stream, std::shared_ptr<Capture>* found = nullptr);
  bool is_own_stream(const Range* block, Sighting stream);
  void free_unusual(Range* block, bool ordered, StreamRef::Life life, CaptureList open);
  void strike_off(const Range* block);
  void put_back(Range* block, Lane& lane);
  Range* find_live(Address address, Match match);

  // pool_shortage.cpp
  Range* find_room(Lock& lock, const Request& request, Lane& lane);
  Range* try_remedies(Lock& lock, const Request& request, Lane& source);
  Range* try_supply(size_t size, Lane& source, bool may_grow);
  bool should_wait_rather_than_grow(size_t size);
  bool wait_on_stream(Stream stream, Lane& lane);
  bool wait_on_host(Lock* lock, WaitWrapper wrap_wait);
  void await_dying_graphs(Lock& lock);
  void fence_early();
  std::shared_ptr<const Fence> fence();
  void settle(Lane& taker);
  void collect();
  DeviceScope enter();
  Supply& supply();
  size_t room();

  // pool_control.cpp
  void shrink(Lock& lock, size_t target, size_t floor, bool wait);
  [[noreturn, gnu::cold]] void report_shortage(size_t size, std::optional<Owner> owner);
  size_t growth_step() const;
  std::string advice_on_shortage(size_t size, std::optional<Owner> owner);
  size_t pending() { return lanes_.pending() + on_loan_; }
  std::string title() const;

  // pool_watching.cpp
  [[gnu::noinline]] Address allocate_unusual(Request request);
  void check_guards(Address start);
  void note_observers();
  PoolEvent event_for(const Range* block) const;
  void recount();

  // Keeps the ledger true to the supply, however a call ends.
  struct Recount {
    Pool& pool;
    ~Recount() { pool.recount(); }
  };

  SpinLock lock_;
  // The last block freed stays whole, since the next request is often for the same size.
  Range* recent_ = nullptr;
  StreamKey current_key_ = 0;
  Lane* current_lane_;
  Driver& driver_;
  Captures& captures_;
  // Sizes from 1 to this take the fast path. It is 0 while there are observers or guards.
  std::atomic<size_t> usual_sizes_ = 0;
  const size_t guard_;
  std::vector<Observer*> observers_;
  const Setting setting_;
  const bool has_peers_;
  int context_device_ = setting_.device;

  uint64_t requests_ = 0, bytes_requested_ = 0;
  size_t unfenced_ = 0;  // bytes that the current stream can have only after a fence
  uint64_t last_early_fence_ = 0, fence_gap_ = 0;
  Epoch collected_ = 0;
  size_t limit_, floor_ = 0;
  size_t high_water_ = 0;  // of bytes in use, since the last trim

  BlockTable blocks_;
  Ledger ledger_;
  FreeSpace space_;
  Lanes lanes_{driver_, captures_, space_, setting_.device};
  Fences fences_{driver_, captures_};
  CountedDriver counted_{driver_};
  std::unordered_map<const Range*, size_t> loans_;
  size_t on_loan_ = 0;  // bytes that are freed
  std::atomic<bool> wants_lines_ = false;
  std::unique_ptr<Guards> guards_;
  std::vector<int> peers_;
  std::unique_ptr<Supply> supply_;  // made on first use, since it needs a context
};

}  // namespace vrampool::core

#include "pool/pool_fast_path.hpp"
