// Who may reuse freed memory, and when: a lane per stream, lanes that wait for a fence, and lanes that
// graphs hold.
#pragma once

#include <list>
#include <unordered_map>

#include "order/captures.hpp"
#include "space/free_space.hpp"

namespace vrampool::core {

class Lanes {
 public:
  Lanes(Driver& driver, FreeSpace& space) : driver_(driver), space_(space) {}

  // Nobody takes from these two. Blocks that several streams used wait in the first. Those of callers that
  // named no stream wait in the second, which the pool empties before it grows.
  Lane parked, streamless;

  Lane& of_stream(StreamKey key);
  // A second lane of a stream, for callers who vouch that no other stream uses a block past its free.
  // Nothing may be handed over to it.
  Lane& vouched_for(StreamKey identity);
  // Ahead of each free into such a lane, on its own stream. Both need a DeviceScope.
  void mark_vouched(const Lane& lane, Stream stream);
  void collect_vouched(Epoch now);
  // Moves its memory to the same stream's ordinary lane. False if there is none.
  bool merge_vouched(Lane& ordinary, Epoch now);
  bool has(StreamKey key) const { return streams_.contains(key); }
  // Gives the lane of a destroyed stream, whose work has finished, to one that has none yet. False if not.
  bool pass_on(StreamKey destroyed, StreamKey heir);
  // The lane of one stream within one capture.
  Lane& of_capture(std::shared_ptr<Capture> capture, StreamKey key) {
    return held_by({std::move(capture)}, key);
  }
  // Where a freed block goes that these open captures, or the graphs that hold its own lane, may touch.
  // `ordered`: only its own stream has used it.
  Lane& out_of_reach(CaptureList open, Lane& own, bool ordered);

  // Parks what only dead graphs held.
  void release_dead_graphs(Epoch now);
  // Makes clean what was freed in or before a finished epoch.
  void collect(Epoch finished);
  // For a stream that has been made to wait for this epoch's fence.
  void hand_over(Lane& taker, Epoch epoch);

  // Bytes that only a fence keeps from this taker.
  size_t awaiting_fence(const Lane& taker);
  bool has_pending_range(size_t size);
  bool has_unfenced(const Lane& taker, Epoch now);
  size_t held_bytes() const;
  bool any_graph_is_alive() const;
  bool has_live_graph(const Lane& lane) const;
  size_t pending() { return awaiting_fence(space_.clean) + held_bytes(); }

  template <class Visit>
  void for_each_unheld(Visit visit) {
    visit(parked);
    visit(streamless);
    for (Lane* lane = space_.active; lane; lane = lane->next_active) visit(*lane);
  }
  // Visits each lane that graphs hold, and its free bytes, which they may still touch.
  void for_each_held(const std::function<void(const Lane&, const std::vector<Span>&)>& visit) const;

  // Passing streams come and go, and each leaves a lane behind until it is collected.
  bool is_crowded() const { return count() >= crowded_at_; }
  // Drops the lanes that have no ranges and await no blocks.
  void sweep();

 private:
  static constexpr size_t kRoomyCount = 64;

  struct StreamLane {
    StreamLane() { lane.is_idle = true; }
    Lane lane;
    bool lasting = false;
  };
  struct VouchedLane : StreamLane {
    std::optional<OwnedEvent> last_free;
  };
  struct HeldLane {
    Lane lane;
    CaptureList graphs;
  };

  size_t count() const { return streams_.size() + vouched_.size() + held_.size(); }
  void unlink_empty();
  Lane& held_by(CaptureList graphs, StreamKey stream);

  Driver& driver_;
  FreeSpace& space_;
  std::unordered_map<StreamKey, StreamLane> streams_;
  std::unordered_map<StreamKey, VouchedLane> vouched_;
  std::unordered_map<Stream, Lane*> lasting_;
  std::list<HeldLane> held_;
  size_t crowded_at_ = kRoomyCount;
};

}  // namespace vrampool::core
