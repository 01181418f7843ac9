// A pool's side of sleep and spill: the books, and the calls on pages. sleep/moves.cpp has the copies, which
// run with no lock held.
#include "pool/messages.hpp"
#include "pool/pool.hpp"

namespace vrampool::core {

using Presence = Range::Presence;
using State = Region::State;

std::vector<Region*> Pool::regions() {
  Lock lock(lock_);
  std::vector<Region*> all;
  for_each_region([&](Region& region) { all.push_back(&region); });
  return all;
}

void Pool::set_shut(bool is_shut) {
  Lock lock(lock_);
  is_shut_ = is_shut;
  note_unusual();
}

void Pool::await_opening(Lock& lock, WaitWrapper wrap_wait) {
  while (is_shut_) (Unlocked(lock), wrap_wait ? wrap_wait(setting_.rouse) : setting_.rouse());
}

// Else they would serve new blocks, which the card may have room for by now.
// False if it is to be tried again.
bool Pool::drop_strays(Region& region) {
  DeviceScope scope = region.arena.enter();
  if (budget_.room_on_card() < kPageSize) return false;
  Recount recount{*this};
  bool is_idle = region.reclaimer.wait_a_moment();
  return !region.arena.pages()->release_strays() || is_idle;
}

void Pool::require_awake(const Region& region) const {
  if (!region.is_awake())
    throw Error(VRAMPOOL_DRIVER_ERROR,
                "the region " + in_quotes(regions::name(region.id)) + " is asleep: wake it first");
}

void Pool::require_awake(Address inside) {
  Lock lock(lock_);
  await_opening(lock);
  bool any_sleeps = false;
  for_each_region([&](const Region& region) { any_sleeps |= !region.is_awake(); });
  if (const Range* block = any_sleeps ? find_live(inside, Match::inside) : nullptr;
      block && !loans_.holds_on_card(block))
    require_awake(region_of(block));
}

bool Pool::sleeps_with_process() {
  Lock lock(lock_);
  bool found = false;
  for_each_region([&](const Region& region) { found |= !region.is_awake() && !region.sleeps_by_name; });
  return found;
}

void Pool::require_pages() {
  Lock lock(lock_);
  if (!setting_.maps_pages) refuse(title_of(setting_) + " can't sleep: " + kSlabsCannot);
}

bool Pool::await_work(Region& region, Deadline deadline) {
  Lock lock(lock_);
  if (!region.arena.has_supply()) return true;
  DeviceScope scope = region.arena.enter();
  region.arena.lanes().release_dead_graphs(region.fences.now());
  return region.reclaimer.wait_again_until(deadline, lock);
}

bool Pool::begin_sleep(Region& region) {
  Lock lock(lock_);
  if (region.visitors > 0) return false;
  std::vector<const Range*> lent;
  blocks_.for_each([&](const Range* block) {
    if (block->region == region.id && loans_.holds_on_card(block)) lent.push_back(block);
  });
  // Large enough for a copy's full speed, and small enough that the first and last steps take little time.
  size_t most = 4 * setting_.page_rules.largest_page.back();
  std::vector<Batch> batches;
  PageSupply* pages = region.arena.pages();
  auto is_home = [&](const Batch& batch) { return !pages->is_in_host_zone(batch.pages[0].start); };
  if (pages)
    for (Span page : pages->pages_in_use(lent)) {
      if (batches.empty() || batches.back().size + page.size > most ||
          is_home(batches.back()) == pages->is_in_host_zone(page.start))
        batches.emplace_back();
      Batch& batch = batches.back();
      batch.pages.push_back(page);
      batch.offsets.push_back(std::exchange(batch.size, batch.size + page.size));
    }
  std::ranges::stable_partition(batches, is_home);  // those that wake first get the room on the card
  region.batches = std::move(batches);
  region.state = State::moving;
  note_unusual();
  return true;
}

void Pool::commit_to_sleep(Region& region) noexcept {
  Lock lock(lock_);
  blocks_.for_each([&](Range* block) {
    if (block->region == region.id && block->state == Range::State::live &&
        block->presence == Presence::present && !loans_.holds_on_card(block))
      set_presence(block, Presence::asleep);
  });
}

void Pool::vacate(Region& region, const Batch& batch) noexcept try {
  Lock lock(lock_);
  DeviceScope scope = region.arena.enter();
  Recount recount{*this};
  region.arena.pages()->drop_idle_aliases(region.fences.finished());
  region.arena.pages()->vacate(batch.pages);
} catch (const std::exception&) {
  // The pages stay on the card, which loses nothing.
}

void Pool::begin_wake(Region& region) {
  Lock lock(lock_);
  release_vacated(region);
  region.state = State::moving;
}

void Pool::refill(Region& region, const Batch& batch, bool may_overflow) {
  Lock lock(lock_);
  DeviceScope scope = region.arena.enter();
  Recount recount{*this};
  region.arena.pages()->refill(batch.pages, budget_.room(), may_overflow ? budget_.host_room() : 0);
}

std::vector<Span> Pool::sleeping_blocks(Region& region) {
  Lock lock(lock_);
  std::vector<Span> found;
  blocks_.for_each([&](const Range* block) {
    if (block->region == region.id && block->presence == Presence::asleep)
      found.push_back({block->start, block->size});
  });
  return found;
}

void Pool::end_move(Region& region, State state) noexcept {
  Lock lock(lock_);
  region.state = state;
  if (state == State::awake) {
    region.batches.clear();
    blocks_.for_each([&](Range* block) {
      if (block->region != region.id || block->presence != Presence::asleep) return;
      set_presence(block, Presence::present);
      if (guards_ && region.is_discarded) guards_->forget(as_seen(block).start);
    });
    region.is_discarded = region.sleeps_by_name = false;
  }
  release_vacated(region);
  note_unusual();
  if (state == State::awake && &region == &main_) regrow_to_floor();
}

// What reserve() took went with the sleep.
void Pool::regrow_to_floor() noexcept try {
  if (budget_.floor <= budget_.ledger.on_card() + budget_.ledger.asleep || !main_.arena.has_supply()) return;
  DeviceScope scope = main_.arena.enter();
  Recount recount{*this};
  main_.arena.supply().grow(budget_.floor - budget_.ledger.on_card() - budget_.ledger.asleep, budget_.room());
} catch (const std::exception&) {
  // The pool grows as it needs to.
}

void Pool::discard(Region& region) {
  Lock lock(lock_);
  region.is_discarded = true;
  for (Batch& batch : region.batches) batch.backup.reset();
}

// Takes the pages that no block needs any more off the books, and frees the backups that were only theirs.
void Pool::release_vacated(Region& region) noexcept {
  PageSupply* pages = region.arena.pages();
  if (!pages || region.state == State::moving) return;
  size_t before = pages->page_count();
  try {
    DeviceScope scope = region.arena.enter();
    Recount recount{*this};
    region.arena.empty_limbo();
    if (!region.is_awake()) pages->release_all(region.arena.clean());
  } catch (const std::exception&) {
    // They go with the next ones.
  }
  if (pages->page_count() == before) return;
  for (Batch& batch : region.batches) {
    size_t kept = 0;
    for (size_t at = 0; at < batch.pages.size(); ++at) {
      batch.pages[kept] = batch.pages[at];
      batch.offsets[kept] = batch.offsets[at];
      kept += pages->has_page(batch.pages[at].start);
    }
    batch.pages.resize(kept);
    batch.offsets.resize(kept);
  }
  std::erase_if(region.batches, [](const Batch& batch) { return batch.pages.empty(); });
}

void Pool::set_presence(Range* block, Presence presence, bool to_be_freed) {
  size_t size = as_seen(block).size;
  bool is_back = presence == Presence::present;
  block->presence = presence;
  if (!is_back) loans_.note_move(block);
  is_back ? budget_.ledger.note_awake(block->owner, size, to_be_freed)
          : budget_.ledger.note_asleep(block->owner, size);
  if (Region& region = region_of(block); region.id)
    region.in_use = is_back ? region.in_use + size : region.in_use - size;
  if (!to_be_freed) observers_.tell(is_back ? &Observer::woke : &Observer::slept, event_for(block));
}

// All work on the block had finished when it left the card, so only graphs can still want its addresses.
void Pool::free_absent(Region& region, Range* block, CaptureList open) {
  Lane* lane = block->presence == Presence::spilled
                   ? &region.arena.limbo()
                   : region.arena.lane_held_for(block, false, std::move(open));
  set_presence(block, Presence::present, true);
  note_free(region, block);
  loans_.outlasts_free(block);
  region.reclaimer.uses.forget(block);
  region.arena.put_back(block, lane ? *lane : region.arena.clean());
  release_vacated(region);
  note_unusual();
}

size_t Pool::vacated_bytes(Region& region) {
  Lock lock(lock_);
  size_t bytes = 0;
  for (const Batch& batch : region.batches)
    for (Span page : batch.pages) bytes += region.arena.pages()->is_vacated(page.start) ? page.size : 0;
  return bytes;
}

void Pool::require_room(size_t bytes, bool may_overflow) {
  if (bytes == 0) return;
  Lock lock(lock_);
  DeviceScope scope = main_.arena.enter();
  if (bytes > budget_.room_on_card() + (may_overflow ? budget_.host_room() : 0))
    throw Error(VRAMPOOL_OUT_OF_MEMORY,
                describe_no_room_to_return(bytes, setting_.driver.memory(), setting_, budget_));
}

void Pool::note_failed_wake(Region& region, Owner owner) {
  size_t bytes = vacated_bytes(region);
  Lock lock(lock_);
  if (bytes > 0)
    observers_.tell(&Observer::failed, {setting_.kind, setting_.device, 0, bytes, owner, 0, {}, region.id});
}

bool Pool::make_room(const std::function<size_t()>& wanted, Appeal* appeal) {
  constexpr std::chrono::seconds kPatience(5);
  Lock lock(lock_);
  auto missing = [&] {
    size_t bytes = wanted();
    return bytes - std::min(bytes, (main_.arena.enter(), budget_.room_on_card()));
  };
  auto try_again = [&] {
    DeviceScope scope = main_.arena.enter();
    take_from_regions(nullptr, missing(), [](Region& region) { region.reclaimer.wait_a_moment(); });
    take_from_regions(nullptr, missing(), [&](Region& region) {
      if (region.reclaimer.pending() > 0)
        region.reclaimer.wait_until(Deadline::clock::now() + kPatience, lock);
    });
    return missing() == 0;
  };
  auto ask = [&](Favour dearest) {
    auto is_under_limit = [&] { return wanted() <= budget_.limit - budget_.ledger.on_card(); };
    while (appeal && missing() > 0 && is_under_limit() &&
           ask_neighbours(lock, *appeal, wanted() + budget_.spared(), dearest))
      continue;
    return missing() == 0;
  };
  return wanted() == 0 || try_again() ||
         (wanted() <= std::min(budget_.limit, setting_.capacity) &&
          (ask(Favour::unused_memory) || ask_providers(lock, missing(), missing, try_again) ||
           ask(Favour::sleep)));
}

void Pool::require_room_for_backup(size_t bytes) {
  Lock lock(lock_);
  const Ledger& ledger = budget_.ledger;
  if (bytes > budget_.limit - ledger.in_use)
    throw Error(VRAMPOOL_OUT_OF_MEMORY,
                "out of memory: sleeping needs a backup of " + format_size(bytes) +
                    ", and the pinned pool has " + format_size(ledger.in_use) + " in use of its limit of " +
                    format_size(budget_.limit) +
                    ". Discard a region, or raise the limit with VRAMPOOL_PINNED_LIMIT");
  // Locked pages can't be paged out, so the kernel would end some process instead.
  size_t fresh = bytes - std::min(bytes, ledger.unused());
  if (size_t room = fresh ? setting_.driver.room_on_host() : 0; fresh > room)
    throw Error(VRAMPOOL_OUT_OF_MEMORY, "out of memory: sleeping needs " + format_size(fresh) +
                                            " more of host memory, and the host or its container can spare " +
                                            format_size(room) + ". Discard a region, or free host memory");
}

std::shared_ptr<void> Pool::take_backup(size_t size, Owner owner) {
  Lock lock(lock_);
  Arena& arena = main_.arena;
  DeviceScope scope = arena.enter();
  Request request{size, {}, owner};
  main_.reclaimer.settle();
  blocks_.prepare();
  Range* block = take_from_supply(main_, request, arena.clean(), false);
  if (size_t slab = round_up(range_size(request), arena.growth_step()); !block && slab <= budget_.room()) {
    struct Promise {
      Pool& pool;
      size_t bytes;
      ~Promise() {
        pool.budget_.promised -= bytes;
        pool.recount();
      }
    } promise{*this, slab};
    budget_.promised += slab;
    arena.add_slab(slab, lock);
  }
  blocks_.prepare();
  if (!block) block = take_from_supply(main_, request, arena.clean(), true);
  if (!block) report_shortage(size, owner);
  block->lane = &arena.streamless();
  ++block->lane->blocks;
  blocks_.insert(block);
  Address start = hand_out(block, owner);
  observers_.tell(&Observer::allocated, event_for(block));
  lock.unlock();
  return {reinterpret_cast<void*>(start), [this, block](void*) {
            Lock held(lock_);
            note_free(main_, block);
            main_.arena.put_back(block, main_.arena.clean());
          }};
}

size_t Pool::spill(Address start, bool only_ask) {
  Lock lock(lock_);
  Range* block = find_live(start, Match::start);
  if (!block || !setting_.maps_pages || is_shut_ || block->presence != Presence::present ||
      loans_.holds_on_card(block))
    return 0;
  Region& region = region_of(block);
  if (!region.is_awake()) return 0;
  std::vector<Span> pages = region.arena.pages()->own_pages(block);
  size_t bytes = total_size(pages);
  if (only_ask || bytes == 0) return bytes;
  DeviceScope scope = region.arena.enter();
  Recount recount{*this};
  region.arena.pages()->vacate(pages);
  set_presence(block, Presence::spilled);
  if (guards_) guards_->forget(start);
  note_unusual();
  return bytes;
}

void Pool::unspill(Address start) {
  // Another thread may take the room that was made.
  constexpr int kTries = 4;
  std::unique_ptr<Appeal> asked = appeal();
  for (int tries = 1;; ++tries) {
    Lock lock(lock_);
    await_opening(lock);
    Range* block = find_live(start, Match::start);
    if (!block || block->presence != Presence::spilled) return;
    Region& region = region_of(block);
    require_awake(region);
    std::vector<Span> pages = region.arena.pages()->own_pages(block);
    size_t bytes = total_size(pages);
    {
      DeviceScope scope = region.arena.enter();
      size_t host_room = tries == kTries ? budget_.host_room() : 0;
      bool is_back = bytes <= budget_.room_on_card() + host_room &&
                     fits([&] { region.arena.pages()->refill(pages, budget_.room(), host_room); });
      recount();
      if (is_back) return set_presence(block, Presence::present), note_unusual();
      if (tries == kTries) {
        observers_.tell(&Observer::failed, {setting_.kind, setting_.device, 0, bytes, block->owner});
        throw Error(VRAMPOOL_OUT_OF_MEMORY,
                    describe_no_room_to_return(bytes, setting_.driver.memory(), setting_, budget_));
      }
    }
    lock.unlock();
    if (!make_room([&] { return bytes; }, asked.get())) tries = kTries - 1;
  }
}

}  // namespace vrampool::core
