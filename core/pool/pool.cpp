// Allocating where the fast path does not do, and looking at blocks.
#include "pool/pool.hpp"

namespace vrampool::core {

Pool::Pool(const PoolSetting& setting)
    : setting_(setting),
      guard_(setting.has_guards ? Guards::kWidth : 0),
      has_peers_(setting.driver.device_count() > 1) {
  if (setting.has_guards)
    guards_ = std::make_unique<Guards>(setting.driver, setting.captures, setting.owners);
  note_unusual();
}

// Its lane may not be handed others' memory, so where that takes a wait, it is an ordinary block.
Address Pool::allocate_vouched(const Request& request) {
  Request at_once = request;
  at_once.is_vouched = at_once.has_fallback = true;
  Address start = 0;
  return request.size > kLargestSmall && fits([&] { start = allocate_unusual(at_once); }) ? start
                                                                                          : allocate(request);
}

Address Pool::allocate_unusual(Request request) {
  if (request.size == 0) return 0;
  std::string line = guards_ || observers_.want_lines() ? setting_.find_line(request.may_take_gil) : "";
  bool capturing = is_capturing(request.stream, setting_.driver);
  if (request.knows_its_uses) setting_.driver.notice_context();
  std::shared_ptr<Capture> capture;
  bool is_on_host = !setting_.is_device_memory();
  Sighting seen = capturing                ? sight_capturing(request.stream, &capture)
                  : !is_on_host            ? Sighting{key_of(request.stream, setting_.driver)}
                  : request.knows_its_uses ? Sighting{kKeyOfHost | request.owner}
                                           : sight(request.stream);

  Lock lock(lock_);
  await_opening(lock, request.wrap_wait);
  Region& region = region_numbered(has_regions_ ? regions::current() : 0);
  require_awake(region);
  Stay stay(region);
  if (region.has_freed_strays && request.size > kLargestSmall) region.has_freed_strays = !drop_strays(region);
  // As the fast path would place it, so that observing changes nothing.
  Lane& lane = capture                          ? region.arena.lane_for(capture, seen.key)
               : request.is_vouched && seen.key ? region.arena.vouched_lane_for(seen.key)
                                                : region.arena.lane_for(seen.key);
  // The host touches such a block at once, so not even its own stream's order can vouch for it.
  bool awaits_own_stream = is_on_host && seen.key && !request.knows_its_uses;
  if (awaits_own_stream) note_stream(region, request.stream, seen);
  PoolEvent event{setting_.kind, setting_.device, 0,
                  request.size,  request.owner,   is_on_host ? 0 : lane.stream,
                  line,          region.id};
  try {
    if (request.size > kLargestRequest) report_shortage(request.size, request.owner);
    event.start = serve(lock, region, request, lane);
  } catch (const Error&) {
    if (!request.has_fallback) observers_.tell(&Observer::failed, event);
    throw;
  }
  if (region.id) region.in_use += round_up(request.size, kAlignment);
  if (awaits_own_stream) add_user(find_live(event.start, Match::start), request.stream, seen);
  observers_.tell(&Observer::allocated, event);

  // A graph would replay the filling, and its block can't be checked while the graph may still run.
  if (guards_ && !capturing) {
    Unlocked unlocked(lock);
    try {
      DeviceScope scope(setting_.driver, region.arena.context_device());
      guards_->arm({event.kind, event.device, event.start, event.size, event.owner, line}, request.stream);
    } catch (...) {
      free(event.start, StreamRef{});
      throw;
    }
  }
  return event.start;
}

[[gnu::noinline]] Range* Pool::place(Lock& lock, Region& region, Request request, Lane& lane) {
  size_t size = range_size(request);
  region.arena.note_request(size);
  blocks_.prepare();

  ++lane.blocks;  // which also keeps the lane from being swept meanwhile
  Range* block = nullptr;
  try {
    if (region.reclaimer.uses.bytes() > 0 && setting_.is_device_memory() && lane.stream && !lane.held)
        [[unlikely]]
      note_stream(region, request.stream, {lane.stream, false, setting_.device});
    region.reclaimer.fence_early_if_due();
    if (budget_.owner_may_take(request))
      block = region.arena.take_at_hand(size, region.arena.source_for(lane));
    if (!block) [[unlikely]]
      block = find_room(lock, region, request, lane);
  } catch (...) {
    --lane.blocks;
    throw;
  }
  block->lane = &lane;
  block->region = region.id;
  blocks_.insert(block);
  return block;
}

Region& Pool::region_numbered(RegionId id) {
  Region* region = &main_;
  while (region->id != id && region->next) region = region->next.get();
  if (region->id == id) return *region;
  auto fresh = std::make_unique<Region>(setting_, blocks_, id);
  for (int peer : main_.arena.peers()) fresh->arena.open_to(peer);
  return *(region->next = std::move(fresh));
}

size_t Pool::in_use_of(const Region& region) {
  if (region.id) return region.in_use;
  size_t bytes = budget_.ledger.in_use;
  for_each_region([&](const Region& named) { bytes -= named.in_use; });
  return bytes;
}

void Pool::expect_regions() {
  Lock lock(lock_);
  has_regions_ = setting_.is_device_memory();
  note_unusual();
}

bool Pool::pass_blocks_on(StreamKey destroyed, StreamKey heir) {
  Lock lock(lock_);
  bool has_passed = false;
  for_each_region([&](Region& region) { has_passed |= region.arena.lanes().pass_on(destroyed, heir); });
  return has_passed;
}

bool Pool::has_lane_for(StreamKey stream) {
  Lock lock(lock_);
  bool has_one = false;
  for_each_region([&](Region& region) { has_one |= region.arena.lanes().has(stream); });
  return has_one;
}

void Pool::forget_handle(std::optional<Stream> stream) {
  Lock lock(lock_);
  for_each_region([&](Region& region) { region.reclaimer.uses.forget_handle(stream); });
}

Sighting Pool::sight(StreamRef stream) {
  Driver& driver = setting_.driver;
  if (is_capturing(stream, driver)) [[unlikely]]
    return sight_capturing(stream);
  Sighting seen{key_of(stream, driver)};
  if (!stream.is_named() || stream.handle > kPerThreadStream) return seen;
  // Each device has default streams of its own, and few callers say which they mean.
  seen.device = stream.device >= 0 ? stream.device : has_peers_ ? driver.current_device() : 0;
  if (stream.device >= 0 || !has_peers_) return seen;
  if (setting_.kind != Kind::pinned) return seen.device == setting_.device ? seen : Sighting{};
  for (int device = 0; device < driver.device_count(); ++device)
    if (device != seen.device && driver.has_context(device)) return {};
  return seen;
}

// In a capture, only the handle tells streams apart. So one that may die, and pass its handle on, reuses
// nothing, but for the first that was seen, which is nearly always the one that began the capture.
Sighting Pool::sight_capturing(StreamRef stream, std::shared_ptr<Capture>* found) {
  int device = found && setting_.is_device_memory() ? setting_.device : device_in_use(setting_.driver);
  // There is none if the capture is invalidated already: then no graph will ever know the block.
  auto capture = setting_.captures.notice(stream, device);
  if (found) *found = capture;
  if (!capture || !setting_.is_device_memory()) return {0, true};
  if (stream.handle == kPerThreadStream) return {key_of_per_thread_stream(), true};
  bool is_steady = stream.life == StreamRef::Life::lasting || stream.handle == capture->first_stream;
  return {is_steady ? stream.handle : 0, true};
}

std::optional<std::pair<Block, LoanTag>> Pool::begin_loan(Address inside, LoanTag tag) {
  Lock lock(lock_);
  await_opening(lock);
  Range* block = find_live(inside, Match::inside);
  if (!block) return std::nullopt;
  if (!loans_.holds_on_card(block)) require_awake(region_of(block));
  return std::pair(as_seen(block), loans_.begin(block, tag));
}

std::optional<uint64_t> Pool::buffer_id_of(Address start, LoanTag fresh) {
  Lock lock(lock_);
  Range* block = find_live(start, Match::start);
  return block ? std::optional(loans_.buffer_id(block, fresh)) : std::nullopt;
}

void Pool::keep_on_card(Block bytes, const char* reason, LoanTag (*fresh_tag)()) {
  Lock lock(lock_);
  blocks_.for_each([&](Range* block) {
    bool overlaps = bytes.start - block->start < block->size || block->start - bytes.start < bytes.size;
    if (overlaps && block->state == Range::State::live && block->presence == Range::Presence::present &&
        region_of(block).is_awake())
      loans_.keep_on_card(block, fresh_tag(), reason);
  });
}

std::optional<Block> Pool::resume_loan(LoanTag tag) {
  Lock lock(lock_);
  auto is_at_rest = [&] { return loans_.tagged(tag) && !loans_.holds_on_card(loans_.tagged(tag)); };
  if (is_at_rest()) await_opening(lock);
  if (is_at_rest()) require_awake(region_of(loans_.tagged(tag)));
  if (is_at_rest() && loans_.tagged(tag)->presence == Range::Presence::spilled) return std::nullopt;
  const Range* block = loans_.resume(tag);
  return block ? std::optional(as_seen(block)) : std::nullopt;
}

void Pool::end_loan(Address start) {
  Lock lock(lock_);
  Range* block = blocks_.find(start - guard_);
  if (loans_.end(block)) region_of(block).arena.put_back(block, *block->lane);
}

std::vector<PageRef> Pool::pages_under(Block bytes, PageListener listener) {
  Lock lock(lock_);
  Region& region = has_regions_ ? region_of(find(bytes.start, Match::inside)) : main_;
  return region.arena.supply().pages_under(bytes.start, bytes.size, listener);
}

std::optional<Block> Pool::block_at(Address address, Match match) {
  Lock lock(lock_);
  const Range* block = find_live(address, match);
  return block ? std::optional(as_seen(block)) : std::nullopt;
}

std::vector<Block> Pool::blocks_of(Owner owner) {
  std::vector<Block> found;
  Lock lock(lock_);
  blocks_.for_each([&](const Range* block) {
    if (block->state == Range::State::live && block->owner == owner) found.push_back(as_seen(block));
  });
  return found;
}

Range* Pool::find_live(Address address, Match match) {
  Range* found = find(address, match);
  return found && found->state == Range::State::live ? found : nullptr;
}

Range* Pool::find(Address address, Match match) {
  Range* found = blocks_.find(address - guard_);
  if (found || match == Match::start) return found;
  bool may_be_ours = !setting_.maps_pages;
  for_each_region([&](Region& region) {
    if (PageSupply* pages = region.arena.pages()) may_be_ours |= pages->has_address(address);
  });
  if (may_be_ours)
    blocks_.for_each([&](Range* block) {
      if (address - block->start < block->size) found = block;
    });
  return found;
}

void Pool::add_observer(Observer& observer) {
  Lock lock(lock_);
  observers_.add(observer);
  note_unusual();
  if (size_t bytes = budget_.ledger.reserved) observer.reserved({setting_.kind, setting_.device, 0, bytes});
  std::vector<const Range*> live;
  blocks_.for_each([&](const Range* block) {
    if (block->state == Range::State::live) live.push_back(block);
  });
  std::ranges::sort(live, {}, &Range::start);  // so that a replay lays them out alike
  for (const Range* block : live) {
    observer.found(event_for(block));
    if (block->presence != Range::Presence::present) observer.slept(event_for(block));
  }
}

void Pool::remove_observer(Observer& observer) {
  Lock lock(lock_);
  observers_.remove(observer);
  note_unusual();
}

void Pool::note_unusual() {
  bool is_off_card = is_shut_ || budget_.ledger.asleep > 0 || budget_.ledger.overflow > 0;
  for_each_region([&](const Region& region) { is_off_card |= !region.is_awake(); });
  if (is_off_card) has_been_off_card_ = true;
  may_be_off_card_.store(is_off_card, std::memory_order_relaxed);
  is_unusual_ = observers_.any() || guards_ || !setting_.is_device_memory() || has_regions_ || is_off_card;
  usual_sizes_.store(is_unusual_ ? 0 : kLargestRequest, std::memory_order_relaxed);
}

PoolEvent Pool::event_for(const Range* block) const {
  Block seen = as_seen(block);
  return {setting_.kind,
          setting_.device,
          seen.start,
          seen.size,
          block->owner,
          setting_.is_device_memory() ? block->lane->stream : 0,
          {},
          block->region};
}

}  // namespace vrampool::core
