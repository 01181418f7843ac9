// A pool's memory: its free space, the lanes that sort it, and the supply behind it.
// The current stream's recent blocks stay whole. Nothing outside sees that: every way to the lanes or the
// supply puts them back first.
#pragma once

#include "base/spin_lock.hpp"
#include "order/fences.hpp"
#include "order/lanes.hpp"
#include "pool/setting.hpp"
#include "space/block_table.hpp"
#include "space/recent_blocks.hpp"
#include "supply/page_supply.hpp"
#include "supply/placement.hpp"

namespace vrampool::core {

class Arena {
 public:
  Arena(const PoolSetting& setting, BlockTable& blocks, const Fences& fences);

  bool has_stitched = false;  // a block that has come back since the pool last started afresh

  Lane& lane_for(StreamKey key) { return key == current_key_ ? *current_lane_ : switch_lane(key); }
  Lane& lane_for(std::shared_ptr<Capture> capture, StreamKey key) {
    return lanes_.of_capture(std::move(capture), key);
  }
  Lane& vouched_lane_for(StreamKey key) { return lanes_.vouched_for(identity_of(key)); }
  void mark_vouched(const Lane& lane, Stream stream) { lanes_.mark_vouched(lane, stream); }
  // What a lane's requests take from.
  Lane& source_for(Lane& lane) { return lane.stream ? lane : space_.clean; }
  bool is_current(const Range* block, StreamKey key) const {
    return key == current_key_ && block->lane == current_lane_;
  }
  // The same for every way of naming one stream.
  StreamKey identity_of(StreamKey key) {
    return (key == current_key_ ? *current_lane_ : lanes_.of_stream(key)).stream;
  }
  bool is_own_stream(const Range* block, Sighting stream);

  // The fast path's two ends. Such a block never leaves the block table.
  Range* take_recent(size_t size, const Lane& lane) { return recent_.take(size, lane); }
  void keep_recent(Range* block) {
    block->state = Range::State::just_freed;
    if (block->lane != current_lane_ || !recent_.keep_small(block)) keep_or_put_back(block);
  }

  // Counts a request that the fast path could not serve.
  void note_request(size_t size) {
    recent_.open();
    ++requests_;
    placement_.note_request(size);
  }
  uint64_t requests() const { return requests_; }

  // Enters it in the block table, until it is put back.
  void note_placed(Range* block) {
    blocks_.insert(block);
    placement_.note_placed(*block);
  }

  // Each is null if it finds no room. The first takes constant time.
  Range* take_at_hand(size_t size, Lane& source) {
    // Recent blocks have no say in where pages go. Else a loop would not meet its cached aliases again.
    if (size > kLargestSmall || !source.bins(true).find(size)) retire_recent();
    return placement_.take_at_hand(size, source);
  }
  // Needs a DeviceScope.
  Range* take_from_supply(size_t size, Lane& source, size_t in_use, const Means& means);
  // What the card lacked for the last such call, which asked for this size. 0 if the card was not the cause.
  size_t refused(size_t size) const { return supply_ ? supply_->refused : round_up(size, kPageSize); }
  // Small and large blocks share a page only as the last resort.
  Range* take_from_other_class(size_t size, Lane& source);

  // Where a block goes that open captures, or the graphs that hold its lane, may touch. Null if there is
  // none. `ordered`: only its own stream has used it.
  Lane* lane_held_for(const Range* block, bool ordered, CaptureList open);
  // For blocks that wait for a fence: those whose callers named no stream, and all others.
  Lane& streamless() { return lanes_.streamless; }
  Lane& parked() { return lanes_.parked; }
  void put_back(Range* block, Lane& lane);

  Lanes& lanes() {
    retire_recent();
    return lanes_;
  }
  Lane& clean() { return space_.clean; }
  // Bytes that the current stream can have only after a fence.
  size_t unfenced() const { return unfenced_; }
  void note_unfenced(size_t bytes) { unfenced_ += bytes; }
  bool is_crowded() const { return lanes_.is_crowded(); }
  // Every block freed so far belongs to the epoch that is about to be closed.
  void end_epoch() {
    retire_recent();
    unfenced_ = 0;
  }

  DeviceScope enter();
  int context_device() const { return context_device_; }
  size_t reserved() const { return supply_ ? supply_->reserved() : 0; }
  size_t overflow() const { return supply_ ? supply_->overflow() : 0; }
  size_t growth_step() const;
  uint64_t driver_calls() const { return counted_.calls(); }
  bool has_supply() const { return supply_ != nullptr; }
  // Made on first use, since it needs a context. Needs a DeviceScope, as shrink() does.
  Supply& supply();
  // Null on slabs, and before the first use.
  PageSupply* pages() { return setting_.maps_pages ? static_cast<PageSupply*>(supply_.get()) : nullptr; }
  Pages::Bytes page_bytes() { return pages() ? pages()->pages().bytes() : Pages::Bytes{}; }
  bool has_live_graph(const Lane& lane) const { return lanes_.has_live_graph(lane); }
  void for_each_held_lane(const auto& visit) const { lanes_.for_each_held(visit); }
  // Of the pages off the card that it touches, those that count.
  size_t bytes_under(const Range& block, auto counts) {
    size_t bytes = 0;
    auto add = [&](Address, const Page& page) { bytes += std::invoke(counts, page) ? page.size : 0; };
    if (page_bytes().off_card() > 0)
      for_each_part(block, [&](Span part) { pages()->pages().for_each(part, add); });
    return bytes;
  }
  // The free pages off the card that no work can touch.
  void release_off_card();
  // Has the driver make a slab with no lock held, so that several threads can. False if it has no memory.
  bool add_slab(size_t size, SpinLock::Held& lock);
  size_t largest_hole(Lane& source);
  void shrink(size_t target, size_t floor);
  void open_to(int device);
  const std::vector<int>& peers() const { return peers_; }

 private:
  void keep_or_put_back(Range* block);
  void retire_large() {
    if (Range* block = recent_.take_large()) put_back(block, *block->lane);
  }
  void retire_recent();
  Lane& switch_lane(StreamKey key);

  StreamKey current_key_ = 0;
  Lane* current_lane_;
  const PoolSetting& setting_;
  BlockTable& blocks_;
  const Fences& fences_;
  int context_device_ = setting_.device;

  uint64_t requests_ = 0;
  size_t unfenced_ = 0;

  RecentBlocks recent_;
  FreeSpace space_;
  Placement placement_{space_, setting_.maps_pages, setting_.page_rules};
  Lanes lanes_{setting_.driver, space_};
  CountedDriver counted_{setting_.driver};
  std::vector<int> peers_;
  std::unique_ptr<Supply> supply_;
};

}  // namespace vrampool::core
