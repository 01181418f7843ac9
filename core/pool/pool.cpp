// Placing and freeing blocks with what is at hand, in constant time.
#include "pool/pool.hpp"

namespace vrampool::core {

Pool::Pool(const Setting& setting)
    : driver_(setting.driver),
      captures_(setting.captures),
      guard_(setting.has_guards ? Guards::kWidth : 0),
      setting_(setting),
      has_peers_(setting.driver.device_count() > 1),
      limit_(setting.limit) {
  current_lane_ = &lanes_.streamless;
  ++current_lane_->blocks;
  if (setting.has_guards) guards_ = std::make_unique<Guards>(driver_, captures_, setting.owners);
  note_observers();
}

[[gnu::noinline]] Range* Pool::place(Lock& lock, Request request, Lane& lane) {
  size_t size = range_size(request);
  retire_recent();
  ++requests_;
  bytes_requested_ += size;
  blocks_.prepare();

  ++lane.blocks;  // which also keeps the lane from being swept meanwhile
  Range* block = nullptr;
  try {
    if (unfenced_ >= kPageSize || lanes_.is_crowded()) [[unlikely]]
      fence_early();
    if (owner_may_take(request)) block = take_at_hand(size, source_for(lane));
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

Range* Pool::take_at_hand(size_t size, Lane& source) {
  space_.store.prepare(6);
  bool small = size <= kLargestSmall;
  Range* range = source.bins(small).find(size);
  // Small blocks keep to their stream's pages. For a large one, the closer fit leaves less to stitch later.
  if (!range || !small) {
    Range* clean = space_.clean.bins(small).find(size);
    if (clean && (!range || clean->size < range->size)) range = clean;
  }
  if (!range && small) {
    Range* page = page_at_hand(source);
    if (!page) page = page_at_hand(space_.clean);
    if (page) return space_.open_small_page(page, size);
  }
  return range ? space_.take(range, size) : nullptr;
}

Range* Pool::page_at_hand(Lane& lane) {
  for (size_t size : {kPageSize, 2 * kPageSize}) {
    Range* range = lane.bins(false).find(size);
    if (!range) break;
    Address start = setting_.maps_pages ? round_up(range->start, kPageSize) : range->start;
    if (start + kPageSize <= range->end()) return space_.carve(range, start, kPageSize);
  }
  return nullptr;
}

[[gnu::noinline]] Lane& Pool::switch_lane(StreamKey key) {
  Lane& lane = lanes_.of_stream(key);
  if (&lane != current_lane_) {
    retire_recent();
    if (current_lane_->last_free == fences_.now()) unfenced_ += current_lane_->bytes;
  }
  --current_lane_->blocks;  // the current lane counts one extra, so that it is never swept
  ++lane.blocks;
  current_key_ = key;
  return *(current_lane_ = &lane);
}

inline auto Pool::observe(StreamRef stream) -> Sighting {
  if (is_capturing(stream)) [[unlikely]]
    return observe_capturing(stream);
  if (!is_device_memory()) return {};
  // Each device has default streams of its own.
  if (has_peers_ && stream.handle <= kPerThreadStream && driver_.current_device() != setting_.device)
    return {};
  return {key_of(stream, driver_)};
}

// In a capture, only the handle tells streams apart. So one that may die, and pass its handle on, reuses
// nothing, but for the first that was seen, which is nearly always the one that began the capture.
auto Pool::observe_capturing(StreamRef stream, std::shared_ptr<Capture>* found) -> Sighting {
  // There is none if the capture is invalidated already: then no graph will ever know the block.
  auto capture =
      captures_.notice(stream, found && is_device_memory() ? setting_.device : device_in_use(driver_));
  if (found) *found = capture;
  if (!capture || !is_device_memory()) return {0, true};
  if (stream.handle == kPerThreadStream) return {key_of_per_thread_stream(), true};
  bool is_steady = stream.life == StreamRef::Life::lasting || stream.handle == capture->first_stream;
  return {is_steady ? stream.handle : 0, true};
}

bool Pool::is_own_stream(const Range* block, Sighting stream) {
  const Lane& own = *block->lane;
  if (stream.is_capturing || own.held) [[unlikely]]
    return stream.is_capturing && own.held && own.stream == stream.key;
  return own.stream == (stream.key == current_key_ ? *current_lane_ : lanes_.of_stream(stream.key)).stream;
}

inline void Pool::strike_off(const Range* block) {
  ledger_.remove(block->owner, as_seen(block).size);
  for (Observer* observer : observers_) [[unlikely]]
    observer->freed(event_for(block));
}

bool Pool::free_carefully(Address start, StreamRef stream, bool has_looked_for_captures) {
  Sighting seen = observe(stream);
  if (guard_) [[unlikely]]
    check_guards(start);
  CaptureList open;
  if (captures_.may_be_open()) [[unlikely]]
    open = captures_.open();

  Lock lock(lock_);
  Range* block = blocks_.find(start - guard_);
  if (!block || block->state != Range::State::live) return false;
  bool ordered = !block->shared && block->lane->stream &&
                 (stream.life == StreamRef::Life::own || is_own_stream(block, seen));
  if (!ordered && block->lane->stream && stream.life != StreamRef::Life::own && !has_looked_for_captures) {
    lock.unlock();  // the block's own stream, which this caller did not name, may be capturing
    captures_.notice_tracked();
    return free_carefully(start, stream, true);
  }
  if (!ordered || !open.empty()) [[unlikely]] {
    free_unusual(block, ordered, stream.life, std::move(open));
    return true;
  }
  strike_off(block);
  retire_recent();
  block->state = Range::State::just_freed;
  recent_ = block;
  return true;
}

[[gnu::noinline]] void Pool::free_unusual(Range* block, bool ordered, StreamRef::Life life,
                                          CaptureList open) {
  if (is_device_memory() && !block->shared && (ordered || !block->lane->stream))
    std::erase_if(open, [&](const auto& capture) { return capture->device != setting_.device; });
  Lane& own = *block->lane;
  Lane& lane = !open.empty() || own.held           ? lanes_.out_of_reach(std::move(open), own, ordered)
               : ordered                           ? own
               : life == StreamRef::Life::finished ? space_.clean
               : life == StreamRef::Life::none || !own.stream ? lanes_.streamless
                                                              : lanes_.parked;
  strike_off(block);
  if (!loans_.contains(block)) return put_back(block, lane);
  --own.blocks;
  ++lane.blocks;
  block->lane = &lane;
  block->state = Range::State::on_loan;
  on_loan_ += block->size;
}

std::optional<Block> Pool::begin_loan(Address inside) {
  Lock lock(lock_);
  Range* block = find_live(inside, Match::inside);
  if (!block) return std::nullopt;
  ++loans_[block];
  block->shared = true;
  return as_seen(block);
}

void Pool::end_loan(Address start) {
  Lock lock(lock_);
  Range* block = blocks_.find(start - guard_);
  auto loan = loans_.find(block);
  if (loan == loans_.end() || --loan->second > 0) return;
  loans_.erase(loan);
  if (block->state != Range::State::on_loan) return;
  on_loan_ -= block->size;
  put_back(block, *block->lane);
}

void Pool::put_back(Range* block, Lane& lane) {
  blocks_.remove(block);
  --block->lane->blocks;
  if (&lane != current_lane_ || !lane.stream) unfenced_ += block->size;
  if (block->stitched) [[unlikely]]
    supply_->take_apart(block, lane, fences_.now());
  else
    space_.give(block, lane, fences_.now());
}

bool Pool::record_stream(Address address, StreamRef stream, Match match) {
  Sighting seen = observe(stream);
  Lock lock(lock_);
  Range* block = find_live(address, match);
  if (block) block->shared |= !is_own_stream(block, seen) || seen.key == 0;
  return block;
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

}  // namespace vrampool::core
