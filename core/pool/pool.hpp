// One kind of memory on one device. The pool itself has the lock, the block table, the fast path and the
// order of remedies. Its parts have the rest.
#pragma once

#include <optional>

#include "observe/guards.hpp"
#include "pool/budget.hpp"
#include "pool/heap.hpp"
#include "pool/loans.hpp"

namespace vrampool::core {

class Pool {
 public:
  explicit Pool(const PoolSetting& setting);

  const PoolSetting& setting() const { return setting_; }

  // A size of 0 gives 0.
  Address allocate(const Request& request);
  // False if no live block starts here.
  bool free(Address start, StreamRef stream = kOwnStream);
  // For a caller who vouches that no other stream uses the block past its free, as those of cuMemAllocAsync
  // do. Anyone may then have it once that one stream has passed the free. A small block is not worth an
  // event.
  Address allocate_vouched(const Request& request);
  // Comes before such a block's free.
  void vouch_for_free(Address start, StreamRef stream);
  // For a stream that is `none`: any stream may use the block. False if the address is in no live block.
  bool record_stream(Address address, StreamRef stream, Match match);
  // For a block with no stream, whose owner hands out parts of it. An address in it means such a part, so
  // free() and record_stream() deny the block until this is undone.
  void set_subdivided(Address start, bool is_subdivided);
  // From a destroyed stream whose work has finished, to a new one. False if there was nothing to pass on.
  bool pass_blocks_on(StreamKey destroyed, StreamKey heir);
  bool has_lane_for(StreamKey stream);
  // The handle is about to die, though it was to outlast some blocks. With none, any may be.
  void forget_handle(std::optional<Stream> stream);
  // Slabs die with the primary context that made them. Pages belong to none.
  bool has_slabs_of(int device) {
    Lock lock(lock_);
    return main_.arena.has_supply() && !setting_.maps_pages && main_.arena.context_device() == device;
  }
  std::optional<Block> block_at(Address address, Match match);
  std::vector<Block> blocks_of(Owner owner);

  // Keeps the block at this address from reuse, even once it is freed, and on its pages, until the loan ends.
  // Unless the block has a tag already, it takes this one.
  std::optional<std::pair<Block, LoanTag>> begin_loan(Address inside, LoanTag tag);
  // No later block has it, nor this one on other pages.
  std::optional<uint64_t> buffer_id_of(Address start, LoanTag fresh);
  // The live blocks among these bytes stay on their pages until they are freed.
  void keep_on_card(Block bytes, const char* reason, LoanTag (*fresh_tag)());
  // None if it has been put back.
  std::optional<Block> block_tagged(LoanTag tag);
  // One more loan of such a block.
  std::optional<Block> resume_loan(LoanTag tag, bool only_if_held);
  void end_loan(Address start);
  void count_loose_loan(LoanTag tag, int step) { void(Lock(lock_)), loans_.count_loose(tag, step); }
  void settle_loans_with(Loans::Settle settle) { loans_.settle = settle; }
  void settle_loans() { loans_.settle.load()(); }
  // For bytes of a block that is on loan. None on slabs.
  std::vector<PageRef> pages_under(Block bytes, PageListener listener);

  void add_observer(Observer& observer);
  void remove_observer(Observer& observer);

  void reserve(size_t bytes);
  size_t limit();
  void set_limit(size_t bytes);
  // Host memory that the pool may grow into, when nothing else helps.
  size_t overflow_limit() { return budget_.overflow_limit; }
  void set_overflow_limit(size_t bytes);
  // Refuses more than the host can lock.
  static void check_overflow(size_t bytes);
  enum class Trim {
    all,               // and forget the floor
    to_floor,          // a library's empty_cache
    to_floor_no_wait,  // only what has finished
  };
  void trim(Trim how, size_t enough = SIZE_MAX);
  // For other processes. A glance makes no driver call, and is none if the lock stays taken so long.
  std::optional<Glance> glance(std::chrono::milliseconds patience);
  // False if none of it could go back, as when it lies in pieces or its work goes on.
  bool give_spare();
  // Null if the pool has no neighbours.
  std::unique_ptr<Appeal> appeal() const {
    return setting_.appeal ? setting_.appeal(setting_.device) : nullptr;
  }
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

  // On the card, by every remedy short of overflow, each with a bounded wait. Any thread may call it.
  bool make_room(const std::function<size_t()>& wanted, Appeal* appeal);
  // For when what reserve() took has gone back.
  void regrow_to_floor() noexcept;
  // These three need no lock. The first: a page is off the card, or a block is not awake.
  bool has_any_away() const { return has_any_away_.load(std::memory_order_relaxed); }
  bool has_been_off_card() const { return has_been_off_card_; }
  bool may_overflow() const { return budget_.overflow_limit > 0; }

  // Of the pinned pool, for a caller that finishes its own work on the block. It asks no provider, and
  // threads pin their blocks side by side.
  std::shared_ptr<void> take_unordered(size_t size, Owner owner);

  size_t unused() { return void(Lock(lock_)), budget_.ledger.unused(); }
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
  friend class Mover;
  using Lock = SpinLock::Held;

  static constexpr size_t kLargestRequest = kSizeBound / 2;

  // A range holds a block and, in debug mode, a guard on each side.
  size_t range_size(const Request& request) const { return round_up(request.size, kAlignment) + 2 * guard_; }
  Block as_seen(const Range* block) const {
    return {block->start + guard_, block->size - 2 * guard_, block->subdivided, block->owner};
  }

  // The lock may be let go in `visit`, since heaps are only ever added at the end.
  template <class Visit>
  void for_each_heap(Visit visit) {
    for (Heap* heap = &main_; heap; heap = heap->next.get()) visit(*heap);
  }

  // fast_path.hpp
  Range* serve(Lock& lock, Heap& heap, const Request& request, Lane& lane);
  void hand_out(Range* block, Owner owner);

  // pool.cpp
  [[gnu::noinline]] Address allocate_unusual(Request request);
  Range* place(Lock& lock, Heap& heap, Request request, Lane& lane);
  void await_opening(Lock& lock, WaitWrapper wrap_wait = nullptr);
  Heap& heap_for(RegionId region);
  Heap& heap_of(const Range* block) { return heap_for(block->region); }
  void count_as(Range* block, Range::Rest rest, bool to_be_freed = false);
  size_t in_use_of(const Heap& heap);
  Range* find(Address address, Match match);
  Range* find_live(Address address, Match match);
  Sighting sight(StreamRef stream);
  Sighting sight_capturing(StreamRef stream, std::shared_ptr<Capture>* found = nullptr);
  void note_unusual();
  void note_paging(const Paging& more);
  PoolEvent event_for(const Range* block) const;

  // freeing.cpp
  bool free_carefully(Address start, StreamRef stream);
  Lane* lane_for_unordered(Range* block, StreamRef stream, Sighting seen);
  void add_user(Range* block, StreamRef stream, Sighting seen) noexcept;
  void note_stream(Heap& heap, StreamRef stream, Sighting seen) noexcept;
  Use use_of(Heap& heap, StreamRef stream, Sighting seen);
  void note_free(Heap& heap, Range* block);
  void check_guards(Address start);
  void release_off_card(Heap& heap) noexcept;
  void as_work(const std::function<void()>& action) {
    if (!setting_.keeper || !setting_.is_device_memory()) return action();
    setting_.keeper->as_work(action);
  }

  // remedies.cpp
  Range* find_room(Lock& lock, Heap& heap, const Request& request, Lane& lane);
  bool ask_providers(Lock& lock, size_t size, const std::function<size_t()>& missing,
                     const std::function<bool()>& try_again);
  Range* try_remedies(Lock& lock, Heap& heap, const Request& request, Lane& source,
                      bool may_ask_neighbours = false);
  Range* take_from_supply(Heap& heap, const Request& request, Lane& source, bool may_grow,
                          bool is_last_try = false);
  Range* take_with_overflow(Heap& heap, const Request& request, Lane& source);
  void admit(Lock& lock, Heap& heap, Range* block, const Request& request);
  Range* wait_rather_than_grow(Lock& lock, Heap& heap, const Request& request, Lane& source);
  Range* keep_to_own_limit(Lock& lock, Heap& heap, const Request& request, Lane& source);
  void outgrow_slabs(size_t size, Lane& source);
  Range* wait_rather_than_fail(Lock& lock, Heap& heap, const Request& request, Lane& source);
  bool take_from_heaps(const Heap* taker, size_t bytes, const std::function<void(Heap&)>& wait);
  [[noreturn, gnu::cold]] void report_shortage(size_t size, std::optional<Owner> owner,
                                               Appeal* appeal = nullptr, const std::string& cause = "");

  // neighbours.cpp
  size_t lacking_on_card(Heap& heap, const Request& request);
  bool ask_neighbours(Lock& lock, Appeal& appeal, size_t bytes, Favour dearest,
                      WaitWrapper wrap_wait = nullptr);
  size_t lacking_with_neighbours(Heap& heap, const Request& request);
  bool wait_for_neighbours(Lock& lock, Appeal& appeal, size_t bytes, WaitWrapper wrap_wait = nullptr);
  Range* take_from_sharers(Lock& lock, Heap& heap, const Request& request, Lane& source);
  Range* take_from_neighbours(Lock& lock, Heap& heap, const Request& request, Lane& source, Appeal& appeal);
  size_t kept_from_neighbours() const;

  // sizing.cpp
  void shrink(Lock& lock, size_t target, size_t floor, Trim how);
  void shrink(Lock& lock, Heap& heap, size_t target, size_t floor, Trim how);
  void wait_as_a_cache_would(Lock& lock, Heap& heap);
  size_t share_of(const Heap& heap, size_t whole) const;
  size_t pending_in_heaps();
  // Free bytes of pages that are asleep are not reserved.
  size_t pending() { return std::min(pending_in_heaps() + loans_.freed_bytes(), budget_.ledger.unused()); }
  void recount();

  // Keeps the ledger true to the supply, however a call ends.
  struct Recount {
    Pool& pool;
    ~Recount() { pool.recount(); }
  };

  SpinLock lock_;
  // Sizes from 1 to this take the fast path. It is 0 while the pool is unusual.
  std::atomic<size_t> usual_sizes_ = 0;
  // It has host memory, observers or guards, or is shut: whoever wants memory then goes to the keeper first.
  bool is_unusual_ = false, is_shut_ = false;
  std::atomic<bool> has_any_away_ = false, has_been_off_card_ = false;
  bool hears_of_launches_ = false;
  uint32_t launches_ = 0;  // that the mover has heard of. Until it listens, new blocks stand in for them
  const PoolSetting setting_;
  const size_t guard_;
  const bool has_peers_;
  Observers observers_;
  BlockTable blocks_;
  Heap main_{setting_, blocks_, 0};
  Budget budget_{setting_};
  Loans loans_;
  std::unique_ptr<Guards> guards_;
};

}  // namespace vrampool::core

#include "pool/fast_path.hpp"
