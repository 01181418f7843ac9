// The common case, a device block that stays on one stream. It is inlined into each library's hook, because
// passing the arguments through memory would cost as much as the work. Only pool.hpp includes this.
#pragma once

namespace vrampool::core {

[[gnu::always_inline]] inline Address Pool::allocate(const Request& request) {
  if (request.size - 1 >= usual_sizes_.load(std::memory_order_relaxed) || regions::current() ||
      is_capturing(request.stream, setting_.driver)) [[unlikely]]
    return allocate_unusual(request);
  StreamKey key = key_of(request.stream, setting_.driver);
  Lock lock(lock_);
  if (is_unusual_) [[unlikely]] {  // it became so while this thread waited for the lock
    lock.unlock();
    return allocate_unusual(request);
  }
  return serve(lock, main_, request, main_.arena.lane_for(key))->start;
}

[[gnu::always_inline]] inline Range* Pool::serve(Lock& lock, Heap& heap, const Request& request, Lane& lane) {
  if (heap.arena.has_stitched && budget_.ledger.in_use == 0) [[unlikely]]
    heap.reclaimer.start_afresh(lane);
  Range* block =
      budget_.owner_may_take(request) ? heap.arena.take_recent(range_size(request), lane) : nullptr;
  if (!block) block = place(lock, heap, request, lane);
  hand_out(block, request.owner);
  return block;
}

[[gnu::always_inline]] inline void Pool::hand_out(Range* block, Owner owner) {
  block->state = Range::State::live;
  block->owner = owner;
  block->users = Range::Users::own_stream;
  budget_.ledger.add(owner, as_seen(block).size);
}

[[gnu::always_inline]] inline bool Pool::free(Address start, StreamRef stream) {
  bool is_own = stream.life == StreamRef::Life::own;
  bool is_usual = usual_sizes_.load(std::memory_order_relaxed) &&
                  (is_own || (stream.is_named() && !(has_peers_ && stream.handle <= kPerThreadStream) &&
                              !is_capturing(stream, setting_.driver)));
  if (is_usual && !setting_.captures.may_be_open()) [[likely]] {
    StreamKey key = key_of(stream, setting_.driver);
    std::lock_guard lock(lock_);
    Range* block = blocks_.find(start);
    if (!block || block->state != Range::State::live) return false;
    if (block->users == Range::Users::own_stream && block->lane->stream && !is_unusual_ &&
        block->is_plain() &&
        (is_own || main_.arena.is_current(block, key) || main_.arena.is_own_stream(block, {key})))
        [[likely]] {
      budget_.ledger.remove(block->owner, block->size);
      main_.arena.keep_recent(block);
      return true;
    }
  }
  return free_carefully(start, stream);
}

}  // namespace vrampool::core
