// Allocating where the fast path does not do, and looking at blocks.
#include "pool/pool.hpp"

namespace vrampool::core {

Pool::Pool(const PoolSetting& setting)
    : setting_(setting),
      guard_(setting.has_guards ? Guards::kWidth : 0),
      has_peers_(setting.driver.device_count() > 1) {
  if (setting.has_guards)
    guards_ = std::make_unique<Guards>(setting.driver, setting.captures, setting.owners);
  note_observers();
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
  // As the fast path would place it, so that observing changes nothing.
  Lane& lane = capture ? arena_.lane_for(capture, seen.key) : arena_.lane_for(seen.key);
  // The host touches such a block at once, so not even its own stream's order can vouch for it.
  bool awaits_own_stream = is_on_host && seen.key && !request.knows_its_uses;
  if (awaits_own_stream) note_stream(request.stream, seen);
  PoolEvent event{
      setting_.kind, setting_.device, 0, request.size, request.owner, is_on_host ? 0 : lane.stream, line};
  try {
    if (request.size > kLargestRequest) report_shortage(request.size, request.owner);
    event.start = serve(lock, request, lane);
  } catch (const Error&) {
    if (!request.has_fallback) observers_.tell(&Observer::failed, event);
    throw;
  }
  if (awaits_own_stream) add_user(find_live(event.start, Match::start), request.stream, seen);
  observers_.tell(&Observer::allocated, event);
  lock.unlock();

  // A graph would replay the filling, and its block can't be checked while the graph may still run.
  if (guards_ && !capturing) {
    try {
      DeviceScope scope(setting_.driver, arena_.context_device());
      guards_->arm({event.kind, event.device, event.start, event.size, event.owner, line}, request.stream);
    } catch (...) {
      free(event.start, StreamRef{});
      throw;
    }
  }
  return event.start;
}

[[gnu::noinline]] Range* Pool::place(Lock& lock, Request request, Lane& lane) {
  size_t size = range_size(request);
  arena_.note_request(size);
  blocks_.prepare();

  ++lane.blocks;  // which also keeps the lane from being swept meanwhile
  Range* block = nullptr;
  try {
    if (reclaimer_.uses.bytes() > 0 && setting_.is_device_memory() && lane.stream && !lane.held) [[unlikely]]
      note_stream(request.stream, {lane.stream, false, setting_.device});
    reclaimer_.fence_early_if_due();
    if (budget_.owner_may_take(request)) block = arena_.take_at_hand(size, arena_.source_for(lane));
    if (!block) [[unlikely]]
      block = find_room(lock, request, lane);
  } catch (...) {
    --lane.blocks;
    throw;
  }
  block->lane = &lane;
  blocks_.insert(block);
  return block;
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

std::optional<Block> Pool::resume_loan(LoanTag tag) {
  Lock lock(lock_);
  const Range* block = loans_.resume(tag);
  return block ? std::optional(as_seen(block)) : std::nullopt;
}

void Pool::end_loan(Address start) {
  Lock lock(lock_);
  Range* block = blocks_.find(start - guard_);
  if (loans_.end(block)) arena_.put_back(block, *block->lane);
}

std::vector<PageRef> Pool::pages_under(Block bytes, PageListener listener) {
  Lock lock(lock_);
  return arena_.supply().pages_under(bytes.start, bytes.size, listener);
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
  if (!found && match == Match::inside)
    blocks_.for_each([&](Range* block) {
      if (address - block->start < block->size) found = block;
    });
  return found;
}

void Pool::add_observer(Observer& observer) {
  Lock lock(lock_);
  observers_.add(observer);
  note_observers();
  if (size_t bytes = budget_.ledger.reserved) observer.reserved({setting_.kind, setting_.device, 0, bytes});
  std::vector<const Range*> live;
  blocks_.for_each([&](const Range* block) {
    if (block->state == Range::State::live) live.push_back(block);
  });
  std::ranges::sort(live, {}, &Range::start);  // so that a replay lays them out alike
  for (const Range* block : live) observer.found(event_for(block));
}

void Pool::remove_observer(Observer& observer) {
  Lock lock(lock_);
  observers_.remove(observer);
  note_observers();
}

void Pool::note_observers() {
  usual_sizes_.store(observers_.any() || guards_ || !setting_.is_device_memory() ? 0 : kLargestRequest,
                     std::memory_order_relaxed);
}

PoolEvent Pool::event_for(const Range* block) const {
  Block seen = as_seen(block);
  return {setting_.kind, setting_.device, seen.start,
          seen.size,     block->owner,    setting_.is_device_memory() ? block->lane->stream : 0};
}

}  // namespace vrampool::core
