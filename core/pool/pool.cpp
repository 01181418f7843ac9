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
  RegionId region = is_on_host ? 0 : regions::current();

  Lock lock(lock_);
  await_opening(lock, request.wrap_wait);
  Heap& heap = heap_for(region);
  // As the fast path would place it, so that observing changes nothing.
  Lane& lane = capture                          ? heap.arena.lane_for(capture, seen.key)
               : request.is_vouched && seen.key ? heap.arena.vouched_lane_for(seen.key)
                                                : heap.arena.lane_for(seen.key);
  if (capture) lane.region = region;
  // The host touches such a block at once, so not even its own stream's order can vouch for it.
  bool awaits_own_stream = is_on_host && seen.key && !request.knows_its_uses;
  if (awaits_own_stream) note_stream(heap, request.stream, seen);
  PoolEvent event{setting_.kind, setting_.device, 0,
                  request.size,  request.owner,   is_on_host ? 0 : lane.stream,
                  line,          region};
  RegionUsage* usage = region ? &budget_.ledger.by_region[region] : nullptr;
  Range* block = nullptr;
  try {
    if (request.size > kLargestRequest) report_shortage(request.size, request.owner);
    block = serve(lock, heap, request, lane);
  } catch (const Error&) {
    if (!request.has_fallback) observers_.tell(&Observer::failed, event);
    throw;
  }
  event.start = as_seen(block).start;
  block->region = region;
  if (usage) usage->bytes += as_seen(block).size, heap.in_use += as_seen(block).size;
  if (awaits_own_stream) add_user(block, request.stream, seen);
  observers_.tell(&Observer::allocated, event);

  // A graph would replay the filling, and its block can't be checked while the graph may still run.
  if (guards_ && !capturing) {
    Unlocked unlocked(lock);
    try {
      as_work([&] {
        DeviceScope scope(setting_.driver, heap.arena.context_device());
        guards_->arm({event.kind, event.device, event.start, event.size, event.owner, line}, request.stream);
      });
    } catch (...) {
      free(event.start, StreamRef{});
      throw;
    }
  }
  return event.start;
}

[[gnu::noinline]] Range* Pool::place(Lock& lock, Heap& heap, Request request, Lane& lane) {
  size_t size = range_size(request);
  heap.arena.note_request(size);
  blocks_.prepare();

  ++lane.blocks;  // which also keeps the lane from being swept meanwhile
  Range* block = nullptr;
  try {
    if (heap.reclaimer.uses.bytes() > 0 && setting_.is_device_memory() && lane.stream && !lane.held)
        [[unlikely]]
      note_stream(heap, request.stream, {lane.stream, false, setting_.device});
    heap.reclaimer.fence_early_if_due();
    if (budget_.owner_may_take(request)) block = heap.arena.take_at_hand(size, heap.arena.source_for(lane));
    if (!block) [[unlikely]]
      block = find_room(lock, heap, request, lane);
  } catch (...) {
    --lane.blocks;
    throw;
  }
  block->lane = &lane;
  block->region = static_cast<RegionId>(heap.number);  // the first of the heap's regions
  block->made_at = block->used_at = launches_ += !hears_of_launches_;
  block->used_by = 0;
  block->is_left_off_card = false;
  heap.arena.note_placed(block);
  if (has_any_away()) [[unlikely]]
    admit(lock, heap, block, request);
  return block;
}

void Pool::await_opening(Lock& lock, WaitWrapper wrap_wait) {
  auto wait = [&] { as_work([] {}); };
  while (is_shut_) wait_unlocked(lock, wrap_wait, wait);
}

Heap& Pool::heap_for(RegionId region) {
  int number = Heap::number_for(region);
  Heap* heap = &main_;
  while (heap->number != number && heap->next) heap = heap->next.get();
  if (heap->number == number) return *heap;
  auto fresh = std::make_unique<Heap>(setting_, blocks_, number);
  for (int peer : main_.arena.peers()) fresh->arena.open_to(peer);
  return *(heap->next = std::move(fresh));
}

// `to_be_freed`: observers hear of the free alone.
void Pool::count_as(Range* block, Range::Rest rest, bool to_be_freed) {
  bool was_awake = block->is_awake();
  block->rest = rest;
  if (was_awake == block->is_awake()) return;
  size_t size = as_seen(block).size, step = was_awake ? -size : size;
  was_awake ? budget_.ledger.note_asleep(block->owner, size)
            : budget_.ledger.note_awake(block->owner, size, to_be_freed);
  heap_of(block).asleep -= step;
  if (block->region) {
    RegionUsage& usage = budget_.ledger.by_region.at(block->region);
    usage.bytes += step, usage.asleep -= step, heap_of(block).in_use += step;
  }
  if (!to_be_freed) observers_.tell(was_awake ? &Observer::slept : &Observer::woke, event_for(block));
}

size_t Pool::in_use_of(const Heap& heap) {
  if (heap.number) return heap.in_use;
  size_t bytes = budget_.ledger.in_use;
  for_each_heap([&](const Heap& named) { bytes -= named.in_use; });
  return bytes;
}

std::shared_ptr<void> Pool::take_unordered(size_t size, Owner owner) {
  Lock lock(lock_);
  Arena& arena = main_.arena;
  DeviceScope scope = arena.enter();
  Request request{size, {}, owner};
  main_.reclaimer.settle();
  blocks_.prepare();
  Range* block = take_from_supply(main_, request, arena.clean(), false);
  if (size_t slab = round_up(range_size(request), arena.growth_step()); !block && slab <= budget_.room()) {
    Recount recount{*this};
    budget_.promised += slab;
    Finally keep_promise{[&] { budget_.promised -= slab; }};
    arena.add_slab(slab, lock);
  }
  blocks_.prepare();
  if (!block) block = take_from_supply(main_, request, arena.clean(), true);
  if (!block) report_shortage(size, owner);
  block->lane = &arena.streamless();
  ++block->lane->blocks;
  arena.note_placed(block);
  hand_out(block, owner);
  observers_.tell(&Observer::allocated, event_for(block));
  lock.unlock();
  return {reinterpret_cast<void*>(as_seen(block).start), [this, block](void*) {
            Lock held(lock_);
            note_free(main_, block);
            main_.arena.put_back(block, main_.arena.clean());
          }};
}

bool Pool::pass_blocks_on(StreamKey destroyed, StreamKey heir) {
  Lock lock(lock_);
  bool has_passed = false;
  for_each_heap([&](Heap& heap) { has_passed |= heap.arena.lanes().pass_on(destroyed, heir); });
  return has_passed;
}

bool Pool::has_lane_for(StreamKey stream) {
  Lock lock(lock_);
  bool has_one = false;
  for_each_heap([&](Heap& heap) { has_one |= heap.arena.lanes().has(stream); });
  return has_one;
}

void Pool::forget_handle(std::optional<Stream> stream) {
  Lock lock(lock_);
  for_each_heap([&](Heap& heap) { heap.reclaimer.uses.forget_handle(stream); });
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
  Range* block = find_live(inside, Match::inside);
  if (!block) return std::nullopt;
  return std::pair(as_seen(block), loans_.begin(block, tag));
}

std::optional<uint64_t> Pool::buffer_id_of(Address start, LoanTag fresh) {
  Lock lock(lock_);
  Range* block = find_live(start, Match::start);
  if (!block) return std::nullopt;
  uint64_t id = loans_.tag_of(block, fresh);
  auto add_moves = [&](Address, const Page& page) { id += page.moves; };
  if (PageSupply* supply = heap_of(block).arena.pages())
    for_each_part(*block, [&](Span part) { supply->pages().for_each(part, add_moves); });
  return id;
}

void Pool::keep_on_card(Block bytes, const char* reason, LoanTag (*fresh_tag)()) {
  Lock lock(lock_);
  blocks_.for_each([&](Range* block) {
    bool overlaps = bytes.start - block->start < block->size || block->start - bytes.start < bytes.size;
    if (overlaps && block->state == Range::State::live) loans_.keep_on_card(block, fresh_tag(), reason);
  });
}

std::optional<Block> Pool::block_tagged(LoanTag tag) {
  Lock lock(lock_);
  const Range* block = loans_.tagged(tag);
  return block ? std::optional(as_seen(block)) : std::nullopt;
}

std::optional<Block> Pool::resume_loan(LoanTag tag, bool only_if_held) {
  Lock lock(lock_);
  const Range* block = loans_.tagged(tag);
  if (!block || (only_if_held && !loans_.holds_on_card(block))) return std::nullopt;
  return loans_.resume(block), as_seen(block);
}

void Pool::end_loan(Address start) {
  Lock lock(lock_);
  Range* block = blocks_.find(start - guard_);
  if (loans_.end(block)) heap_of(block).arena.put_back(block, *block->lane);
}

std::vector<PageRef> Pool::pages_under(Block bytes, PageListener listener) {
  Lock lock(lock_);
  Heap& heap = main_.next ? heap_of(find(bytes.start, Match::inside)) : main_;
  return heap.arena.supply().pages_under(bytes.start, bytes.size, listener);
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
  for_each_heap([&](Heap& heap) {
    if (PageSupply* pages = heap.arena.pages()) may_be_ours |= pages->has_address(address);
  });
  return may_be_ours ? blocks_.holding(address) : nullptr;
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
    if (!block->is_awake()) observer.slept(event_for(block));
  }
}

void Pool::remove_observer(Observer& observer) {
  Lock lock(lock_);
  observers_.remove(observer);
  note_unusual();
}

void Pool::note_unusual() {
  is_unusual_ = observers_.any() || guards_ || !setting_.is_device_memory() || is_shut_;
  usual_sizes_.store(is_unusual_ ? 0 : kLargestRequest, std::memory_order_relaxed);
}

void Pool::note_paging(const Paging& more) {
  Paging& paging = budget_.ledger.paging;
  paging.in += more.in, paging.out += more.out, paging.seconds += more.seconds;
  observers_.tell(&Observer::paged, {.kind = setting_.kind, .device = setting_.device, .paging = more});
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
