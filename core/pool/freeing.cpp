// Freeing where the fast path does not do: which streams a block must wait for, and where it goes.
#include "pool/pool.hpp"

namespace vrampool::core {

using Life = StreamRef::Life;
using Users = Range::Users;

bool Pool::free_carefully(Address start, StreamRef stream, bool has_looked_for_captures) {
  Sighting seen = sight(stream);
  if (guard_) [[unlikely]]
    check_guards(start);
  CaptureList open;
  if (setting_.captures.may_be_open()) [[unlikely]]
    open = setting_.captures.open();

  Lock lock(lock_);
  Range* block = find_live(start, Match::start);
  if (!block || block->subdivided) return false;
  Lane& own = *block->lane;
  bool is_own = stream.life == Life::own;
  bool ordered = block->users == Users::own_stream && own.stream &&
                 (is_own || (setting_.is_device_memory() && arena_.is_own_stream(block, seen)));
  if (!ordered && own.stream && !is_own && !has_looked_for_captures) {
    lock.unlock();  // the block's own stream, which this caller did not name, may be capturing
    setting_.captures.notice_tracked();
    return free_carefully(start, stream, true);
  }

  if (setting_.owners.is_watched[block->owner]) open.clear();
  Lane* lane = arena_.lane_held_for(block, ordered, std::move(open));
  if (!lane && !ordered) lane = lane_for_unordered(block, stream, seen);
  bool awaits_uses = !lane && !ordered;
  if (awaits_uses) reclaimer_.await_uses(block);

  Owner owner = block->owner;
  size_t size = block->size;
  budget_.ledger.remove(owner, as_seen(block).size);
  observers_.tell(&Observer::freed, event_for(block));
  bool is_lent = loans_.outlasts_free(block);
  if (awaits_uses) {
    note_stream(stream, seen);
    return true;
  }
  reclaimer_.uses.forget(block);
  if (!lane)
    arena_.keep_recent(block);
  else if (is_lent)
    loans_.keep(block, *lane);
  else
    arena_.put_back(block, *lane);
  if (lane == &arena_.streamless()) reclaimer_.note_streamless_free(owner, size);
  return true;
}

// Null if the block is to wait for its recorded streams alone.
Lane* Pool::lane_for_unordered(Range* block, StreamRef stream, Sighting seen) {
  Lane& own = *block->lane;
  if (stream.life == Life::finished) return &arena_.clean();
  if (stream.life == Life::none || !own.stream) return &arena_.streamless();
  // This is how the C++ allocators free, and they promise what cudaFree does.
  if (stream.life == Life::passing && stream.handle == 0)
    block->users = Users::any;
  else if (stream.is_named())
    add_user(block, stream, seen);
  bool has_uses = reclaimer_.uses.has_any(block);
  if (block->users == Users::any || (has_uses && loans_.has(block)))
    return setting_.is_device_memory() || is_key_of_host(own.stream) ? &arena_.parked()
                                                                     : &arena_.streamless();
  return has_uses ? nullptr : &own;
}

bool Pool::record_stream(Address address, StreamRef stream, Match match) {
  Sighting seen = sight(stream);
  Lock lock(lock_);
  Range* block = find(address, match);
  // A receiver in this very process may use a block that its sender has freed.
  if (block && block->state == Range::State::on_loan && !block->lane->held)
    Loans::redirect(block, arena_.parked());
  if (!block || block->state != Range::State::live || block->subdivided) return false;
  add_user(block, stream, seen);
  note_stream(stream, seen);
  return true;
}

void Pool::set_subdivided(Address start, bool is_subdivided) {
  Lock lock(lock_);
  if (Range* block = find_live(start, Match::start)) block->subdivided = is_subdivided;
}

void Pool::add_user(Range* block, StreamRef stream, Sighting seen) noexcept try {
  if (seen.key && setting_.is_device_memory() && arena_.is_own_stream(block, seen)) return;
  Users before = std::exchange(block->users, Users::any);
  if (before == Users::any || !seen.takes_events() || !block->lane->stream) return;
  if (reclaimer_.uses.add(block, use_of(stream, seen))) block->users = Users::known;
} catch (const std::exception&) {
  block->users = Users::any;  // which takes no memory to note
}

// The call names this stream, so the blocks that wait for it can have their event now.
void Pool::note_stream(StreamRef stream, Sighting seen) noexcept try {
  if (!seen.takes_events() || reclaimer_.uses.bytes() == 0) return;
  Use use = use_of(stream, seen);
  if (!reclaimer_.uses.wants_mark(use.id)) return;
  DeviceScope scope = arena_.enter();
  reclaimer_.uses.mark(use);
} catch (const std::exception&) {
  // They can still wait for a fence.
}

// The per-thread handle would mean another stream on the thread that frees.
Use Pool::use_of(StreamRef stream, Sighting seen) {
  bool is_default = stream.handle <= kPerThreadStream;
  bool outlasts = is_default ? stream.handle != kPerThreadStream : stream.life >= Life::outlasting;
  return {{arena_.identity_of(seen.key), is_default ? seen.device : -1}, stream.handle, outlasts};
}

void Pool::check_guards(Address start) {
  Lock lock(lock_);
  const Range* block = find_live(start, Match::start);
  if (!block || block->subdivided) return;
  bool is_lent = loans_.has(block);
  lock.unlock();
  DeviceScope scope(setting_.driver, arena_.context_device());
  guards_->check(start, !is_lent);
}

}  // namespace vrampool::core
