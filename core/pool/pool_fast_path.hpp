// The common case, a block that stays on one stream. It is inlined into each library's hook, because passing
// the arguments through memory would cost as much as the work. Only pool.hpp includes this.
#pragma once

namespace vrampool::core {

[[gnu::always_inline]] inline Address Pool::allocate(const Request& request) {
  if (request.size - 1 >= usual_sizes_.load(std::memory_order_relaxed) || is_capturing(request.stream))
      [[unlikely]]
    return allocate_unusual(request);
  // The host touches the other kinds at once, so no stream's order can vouch for them.
  StreamKey key = is_device_memory() ? key_of(request.stream, driver_) : 0;
  Lock lock(lock_);
  if (!observers_.empty()) [[unlikely]] {  // one came while this thread waited for the lock
    lock.unlock();
    return allocate_unusual(request);
  }
  return serve(lock, request, lane_for(key));
}

[[gnu::always_inline]] inline Address Pool::serve(Lock& lock, const Request& request, Lane& lane) {
  bool recent_fits = recent_ && recent_->size == range_size(request) && recent_->lane == &lane;
  Range* block =
      recent_fits && owner_may_take(request) ? std::exchange(recent_, nullptr) : place(lock, request, lane);
  block->state = Range::State::live;
  block->owner = request.owner;
  block->shared = false;
  Block seen = as_seen(block);
  ledger_.add(request.owner, seen.size);
  return seen.start;
}

[[gnu::always_inline]] inline bool Pool::free(Address start, StreamRef stream) {
  bool is_own = stream.life == StreamRef::Life::own;
  bool is_usual = is_own || (stream.is_named() && !(has_peers_ && stream.handle <= kPerThreadStream) &&
                             !is_capturing(stream));
  if (is_usual && !captures_.may_be_open() && usual_sizes_.load(std::memory_order_relaxed)) [[likely]] {
    StreamKey key = key_of(stream, driver_);
    std::lock_guard lock(lock_);
    Range* block = blocks_.find(start);
    if (!block || block->state != Range::State::live) return false;
    bool is_on_current_lane = key == current_key_ && block->lane == current_lane_;
    if (!block->shared && block->lane->stream && observers_.empty() &&
        (is_own || is_on_current_lane || is_own_stream(block, {key}))) [[likely]] {
      ledger_.remove(block->owner, block->size);
      retire_recent();
      block->state = Range::State::just_freed;
      recent_ = block;
      return true;
    }
  }
  return free_carefully(start, stream);
}

}  // namespace vrampool::core
