// Freeing where the fast path does not do: which streams a block must wait for, and where it goes.
#include "pool/pool.hpp"

namespace vrampool::core {

using Life = StreamRef::Life;
using Users = Range::Users;

bool Pool::free_carefully(Address start, StreamRef stream) {
  Sighting seen = sight(stream);
  if (guard_) [[unlikely]]
    check_guards(start);
  CaptureList open;
  if (setting_.captures.may_be_open()) [[unlikely]]
    open = setting_.captures.open();

  Lock lock(lock_);
  Range* block = find_live(start, Match::start);
  if (!block || block->subdivided) return false;
  Region& region = region_of(block);
  if (setting_.owners.is_watched[block->owner]) open.clear();
  if (block->presence != Range::Presence::present) return free_absent(region, block, std::move(open)), true;
  Lane& own = *block->lane;
  bool is_own = stream.life == Life::own;
  bool ordered = block->users == Users::own_stream && own.stream &&
                 (is_own || (setting_.is_device_memory() && region.arena.is_own_stream(block, seen)));

  Lane* lane = region.arena.lane_held_for(block, ordered, std::move(open));
  if (!lane && !ordered) lane = lane_for_unordered(block, stream, seen);
  bool awaits_uses = !lane && !ordered;
  if (awaits_uses) region.reclaimer.await_uses(block);

  Owner owner = block->owner;
  size_t size = block->size;
  note_free(region, block);
  if (budget_.ledger.overflow > 0) region.has_freed_strays |= region.arena.pages()->lies_on_strays(block);
  bool is_lent = loans_.outlasts_free(block);
  if (awaits_uses) {
    note_stream(region, stream, seen);
    return true;
  }
  region.reclaimer.uses.forget(block);
  if (!lane && block->overflows) lane = &own;  // the next such block may fit on the card
  if (!lane)
    region.arena.keep_recent(block);
  else if (is_lent)
    loans_.keep(block, *lane);
  else
    region.arena.put_back(block, *lane);
  if (lane == &region.arena.streamless()) region.reclaimer.note_streamless_free(owner, size);
  return true;
}

void Pool::vouch_for_free(Address start, StreamRef stream) {
  Sighting seen = sight(stream);
  Lock lock(lock_);
  Range* block = find_live(start, Match::start);
  if (!block || !block->lane->is_vouched) return;
  Arena& arena = region_of(block).arena;
  // With no handle there is no event. Any other stream is recorded for the block by its free.
  if (!stream.is_named())
    Loans::redirect(block, arena.lanes().of_stream(block->lane->stream));
  else if (seen.key && arena.is_own_stream(block, seen))
    (arena.enter(), arena.mark_vouched(*block->lane, stream.handle));
}

void Pool::note_free(Region& region, Range* block) {
  size_t size = as_seen(block).size;
  budget_.ledger.remove(block->owner, size);
  if (region.id) region.in_use -= size;
  observers_.tell(&Observer::freed, event_for(block));
}

// Null if the block is to wait for its recorded streams alone.
Lane* Pool::lane_for_unordered(Range* block, StreamRef stream, Sighting seen) {
  Region& region = region_of(block);
  Lane& own = *block->lane;
  if (stream.life == Life::finished) return &region.arena.clean();
  if (stream.life == Life::none || !own.stream) return &region.arena.streamless();
  // This is how the C++ allocators free, and they promise what cudaFree does.
  if (stream.life == Life::passing && stream.handle == 0)
    block->users = Users::any;
  else if (stream.is_named())
    add_user(block, stream, seen);
  bool has_uses = region.reclaimer.uses.has_any(block);
  if (block->users == Users::any || (has_uses && loans_.has(block)))
    return setting_.is_device_memory() || is_key_of_host(own.stream) ? &region.arena.parked()
                                                                     : &region.arena.streamless();
  return has_uses ? nullptr : &own;
}

bool Pool::record_stream(Address address, StreamRef stream, Match match) {
  Sighting seen = sight(stream);
  Lock lock(lock_);
  Range* block = find(address, match);
  // A receiver in this very process may use a block that its sender has freed.
  if (block && block->state == Range::State::on_loan && !block->lane->held)
    Loans::redirect(block, region_of(block).arena.parked());
  if (!block || block->state != Range::State::live || block->subdivided) return false;
  add_user(block, stream, seen);
  note_stream(region_of(block), stream, seen);
  return true;
}

void Pool::set_subdivided(Address start, bool is_subdivided) {
  Lock lock(lock_);
  if (Range* block = find_live(start, Match::start)) block->subdivided = is_subdivided;
}

void Pool::add_user(Range* block, StreamRef stream, Sighting seen) noexcept try {
  Region& region = region_of(block);
  if (seen.key && setting_.is_device_memory() && region.arena.is_own_stream(block, seen)) return;
  Users before = std::exchange(block->users, Users::any);
  if (before == Users::any || !seen.takes_events() || !block->lane->stream) return;
  if (region.reclaimer.uses.add(block, use_of(region, stream, seen))) block->users = Users::known;
} catch (const std::exception&) {
  block->users = Users::any;  // which takes no memory to note
}

// The call names this stream, so the blocks that wait for it can have their event now.
void Pool::note_stream(Region& region, StreamRef stream, Sighting seen) noexcept try {
  if (!seen.takes_events() || region.reclaimer.uses.bytes() == 0) return;
  Use use = use_of(region, stream, seen);
  if (!region.reclaimer.uses.wants_mark(use.id)) return;
  DeviceScope scope = region.arena.enter();
  region.reclaimer.uses.mark(use);
} catch (const std::exception&) {
  // They can still wait for a fence.
}

// The per-thread handle would mean another stream on the thread that frees.
Use Pool::use_of(Region& region, StreamRef stream, Sighting seen) {
  bool is_default = stream.handle <= kPerThreadStream;
  bool outlasts =
      is_default ? stream.handle != kPerThreadStream : stream.life == Life::lasting || setting_.is_watched;
  return {{region.arena.identity_of(seen.key), is_default ? seen.device : -1}, stream.handle, outlasts};
}

void Pool::check_guards(Address start) {
  Lock lock(lock_);
  const Range* block = find_live(start, Match::start);
  if (!block || block->subdivided) return;
  Region& region = region_of(block);
  if (!region.is_awake()) return guards_->forget(start);
  bool is_lent = loans_.has(block);
  Stay stay(region);
  Unlocked unlocked(lock);
  DeviceScope scope(setting_.driver, region.arena.context_device());
  guards_->check(start, !is_lent);
}

}  // namespace vrampool::core
