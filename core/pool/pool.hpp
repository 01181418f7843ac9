// One kind of memory on one device. The pool itself has the lock, the block table, the fast path and the
// order of remedies. Its parts have the rest.
#pragma once

#include <optional>

#include "observe/guards.hpp"
#include "pool/budget.hpp"
#include "pool/loans.hpp"
#include "pool/reclaimer.hpp"

namespace vrampool::core {

class Pool {
 public:
  explicit Pool(const PoolSetting& setting);

  const PoolSetting& setting() const { return setting_; }

  // A size of 0 gives 0.
  Address allocate(const Request& request);
  // False if no live block starts here.
  bool free(Address start, StreamRef stream = kOwnStream);
  // For a stream that is `none`: any stream may use the block. False if the address is in no live block.
  bool record_stream(Address address, StreamRef stream, Match match);
  // For a block with no stream, whose owner hands out parts of it. An address in it means such a part, so
  // free() and record_stream() deny the block until this is undone.
  void set_subdivided(Address start, bool is_subdivided);
  // From a destroyed stream whose work has finished, to a new one. False if there was nothing to pass on.
  bool pass_blocks_on(StreamKey destroyed, StreamKey heir) {
    Lock lock(lock_);
    return arena_.lanes().pass_on(destroyed, heir);
  }
  bool has_lane_for(StreamKey stream) { return Lock(lock_), arena_.lanes().has(stream); }
  // Slabs die with the primary context that made them. Pages belong to none.
  bool has_slabs_of(int device) {
    Lock lock(lock_);
    return arena_.has_supply() && !setting_.maps_pages && arena_.context_device() == device;
  }
  std::optional<Block> block_at(Address address, Match match);
  std::vector<Block> blocks_of(Owner owner);

  // Keeps the block at this address from reuse, even once it is freed, until the loan ends.
  // Unless the block has a tag already, it takes this one.
  std::optional<std::pair<Block, LoanTag>> begin_loan(Address inside, LoanTag tag);
  // One more loan, unless the block has been put back.
  std::optional<Block> resume_loan(LoanTag tag);
  void end_loan(Address start);
  void settle_loans_with(Loans::Settle settle) { loans_.settle = settle; }
  // For bytes of a block that is on loan. None on slabs.
  std::vector<PageRef> pages_under(Block bytes, PageListener listener);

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
  void trim(Trim how, size_t enough = SIZE_MAX);
  // The most that a trim could gain by a wait.
  size_t pending_above_floor();
  // The most that one more block of this owner could have.
  size_t headroom(Owner owner);
  // Lets a peer's kernels reach present and future blocks.
  void open_to(int device);
  // Starts freed memory on its way to being clean, ahead of a capture that will forbid fences.
  void fence_ahead();
  // Whether all queued work ends within a moment. False while a capture is open.
  bool is_idle();

  // Fences first, so that `pending` is what is really unfinished.
  Statistics statistics();
  uint64_t driver_calls();
  // Runs under the lock.
  template <class Action>
  auto with_ledger(Action action) {
    Lock lock(lock_);
    return action(budget_.ledger);
  }
  // For an exiting process, whose lock a signal may have caught. The figures may be a moment apart.
  const Ledger& unlocked_ledger() const { return budget_.ledger; }

 private:
  using Lock = SpinLock::Held;

  static constexpr size_t kLargestRequest = kSizeBound / 2;

  // A range holds a block and, in debug mode, a guard on each side.
  size_t range_size(const Request& request) const { return round_up(request.size, kAlignment) + 2 * guard_; }
  Block as_seen(const Range* block) const {
    return {block->start + guard_, block->size - 2 * guard_, block->subdivided};
  }

  // fast_path.hpp
  Address serve(Lock& lock, const Request& request, Lane& lane);

  // pool.cpp
  [[gnu::noinline]] Address allocate_unusual(Request request);
  Range* place(Lock& lock, Request request, Lane& lane);
  Range* find(Address address, Match match);
  Range* find_live(Address address, Match match);
  Sighting sight(StreamRef stream);
  Sighting sight_capturing(StreamRef stream, std::shared_ptr<Capture>* found = nullptr);
  void note_observers();
  PoolEvent event_for(const Range* block) const;

  // freeing.cpp
  bool free_carefully(Address start, StreamRef stream, bool has_looked_for_captures = false);
  Lane* lane_for_unordered(Range* block, StreamRef stream, Sighting seen);
  void add_user(Range* block, StreamRef stream, Sighting seen) noexcept;
  void note_stream(StreamRef stream, Sighting seen) noexcept;
  Use use_of(StreamRef stream, Sighting seen);
  void check_guards(Address start);

  // remedies.cpp
  Range* find_room(Lock& lock, const Request& request, Lane& lane);
  Range* try_remedies(Lock& lock, const Request& request, Lane& source);
  Range* take_from_supply(const Request& request, Lane& source, bool may_grow, bool is_last_try = false);
  Range* wait_rather_than_grow(Lock& lock, const Request& request, Lane& source);
  Range* keep_to_own_limit(Lock& lock, const Request& request, Lane& source);
  void outgrow_slabs(size_t size, Lane& source);
  Range* wait_rather_than_fail(Lock& lock, const Request& request, Lane& source);
  [[noreturn, gnu::cold]] void report_shortage(size_t size, std::optional<Owner> owner);

  // sizing.cpp
  void shrink(Lock& lock, size_t target, size_t floor, Trim how);
  void wait_as_a_cache_would(Lock& lock);
  size_t pending() { return reclaimer_.pending() + loans_.freed_bytes(); }
  void recount();

  // Keeps the ledger true to the supply, however a call ends.
  struct Recount {
    Pool& pool;
    ~Recount() { pool.recount(); }
  };

  SpinLock lock_;
  // Sizes from 1 to this take the fast path. It is 0 for host memory, and with observers or guards.
  std::atomic<size_t> usual_sizes_ = 0;
  const PoolSetting setting_;
  const size_t guard_;
  const bool has_peers_;
  Observers observers_;
  BlockTable blocks_;
  Fences fences_{setting_.driver, setting_.captures};
  Arena arena_{setting_, blocks_, fences_};
  Reclaimer reclaimer_{setting_, fences_, arena_};
  Budget budget_{setting_};
  Loans loans_;
  std::unique_ptr<Guards> guards_;
};

}  // namespace vrampool::core

#include "pool/fast_path.hpp"
