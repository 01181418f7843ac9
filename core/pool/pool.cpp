// Allocating and freeing, where the fast path does not do.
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
  std::shared_ptr<Capture> capture;
  StreamKey key = capturing                     ? sight_capturing(request.stream, &capture).key
                  : setting_.is_device_memory() ? key_of(request.stream, setting_.driver)
                                                : no_key_for(request.stream, setting_.driver);

  Lock lock(lock_);
  // As the fast path would place it, so that observing changes nothing.
  Lane& lane = capture ? arena_.lane_for(capture, key) : arena_.lane_for(key);
  PoolEvent event{setting_.kind, setting_.device, 0, request.size, request.owner, lane.stream, line};
  try {
    if (request.size > kLargestRequest) report_shortage(request.size, request.owner);
    event.start = serve(lock, request, lane);
  } catch (const Error&) {
    observers_.tell(&Observer::failed, event);
    throw;
  }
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

inline Sighting Pool::sight(StreamRef stream) {
  Driver& driver = setting_.driver;
  if (is_capturing(stream, driver)) [[unlikely]]
    return sight_capturing(stream);
  if (!setting_.is_device_memory()) return {no_key_for(stream, driver)};
  // Each device has default streams of its own.
  if (has_peers_ && stream.handle <= kPerThreadStream && driver.current_device() != setting_.device)
    return {};
  return {key_of(stream, driver)};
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

bool Pool::free_carefully(Address start, StreamRef stream, bool has_looked_for_captures) {
  Sighting seen = sight(stream);
  if (guard_) [[unlikely]]
    check_guards(start);
  CaptureList open;
  if (setting_.captures.may_be_open()) [[unlikely]]
    open = setting_.captures.open();

  Lock lock(lock_);
  Range* block = find_live(start, Match::start);
  if (!block) return false;
  bool is_own = stream.life == StreamRef::Life::own;
  bool ordered = !block->shared && block->lane->stream && (is_own || arena_.is_own_stream(block, seen));
  if (!ordered && block->lane->stream && !is_own && !has_looked_for_captures) {
    lock.unlock();  // the block's own stream, which this caller did not name, may be capturing
    setting_.captures.notice_tracked();
    return free_carefully(start, stream, true);
  }
  Lane* unusual = nullptr;
  if (!ordered || !open.empty())
    unusual = &arena_.lane_for_unusual_free(block, ordered, stream.life, std::move(open));

  budget_.ledger.remove(block->owner, as_seen(block).size);
  observers_.tell(&Observer::freed, event_for(block));
  if (!unusual)
    arena_.keep_recent(block);
  else if (loans_.outlasts_free(block))
    loans_.keep(block, *unusual);
  else
    arena_.put_back(block, *unusual);
  return true;
}

void Pool::check_guards(Address start) {
  Lock lock(lock_);
  const Range* block = find_live(start, Match::start);
  if (!block) return;
  bool is_lent = loans_.has(block);
  lock.unlock();
  DeviceScope scope(setting_.driver, arena_.context_device());
  guards_->check(start, !is_lent);
}

bool Pool::record_stream(Address address, StreamRef stream, Match match) {
  Sighting seen = sight(stream);
  Lock lock(lock_);
  Range* block = find_live(address, match);
  if (block) block->shared |= !arena_.is_own_stream(block, seen) || seen.key == 0;
  return block;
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
  Range* found = blocks_.find(address - guard_);
  if (!found && match == Match::inside)
    blocks_.for_each([&](Range* block) {
      if (address - block->start < block->size) found = block;
    });
  return found && found->state == Range::State::live ? found : nullptr;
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
  usual_sizes_.store(observers_.any() || guards_ ? 0 : kLargestRequest, std::memory_order_relaxed);
}

PoolEvent Pool::event_for(const Range* block) const {
  Block seen = as_seen(block);
  return {setting_.kind, setting_.device, seen.start, seen.size, block->owner, block->lane->stream};
}

}  // namespace vrampool::core
