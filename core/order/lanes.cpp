#include "order/lanes.hpp"

#include <algorithm>

namespace vrampool::core {
namespace {

bool is_gone(const std::shared_ptr<Capture>& capture) { return capture->graph_is_gone; }
bool is_empty(const Lane& lane) { return lane.bytes == 0 && lane.blocks == 0; }

}  // namespace

Lane& Lanes::of_stream(StreamKey key) {
  if (key == 0) return streamless;
  bool is_handle = key > kPerThreadStream && key < kKeyOfThread;
  if (!is_handle) {
    Lane& lane = streams_[key].lane;
    lane.stream = key;
    return lane;
  }
  if (auto known = lasting_.find(key); known != lasting_.end()) return *known->second;
  // By its id, so that a library that can't vouch for the stream shares the lane.
  StreamKey by_id = driver_.stream_id(key) | kKeyOfId;
  Lane& lane = of_stream(by_id);
  streams_[by_id].lasting = true;
  return *(lasting_[key] = &lane);
}

Lane& Lanes::vouched_for(StreamKey identity) {
  Lane& lane = vouched_[identity].lane;
  lane.stream = identity;
  lane.is_vouched = true;
  return lane;
}

void Lanes::mark_vouched(const Lane& lane, Stream stream) {
  if (auto& event = vouched_.at(lane.stream).last_free)
    driver_.record_again(*event, stream);
  else
    event.emplace(driver_, driver_.record_event(stream));
}

void Lanes::collect_vouched(Epoch now) {
  for (auto& [key, one] : vouched_)
    if (one.lane.bytes > 0 && (!one.last_free || driver_.has_finished(*one.last_free)))
      space_.move(one.lane, space_.clean, now);
}

bool Lanes::merge_vouched(Lane& ordinary, Epoch now) {
  auto twin = vouched_.find(ordinary.stream);
  if (twin == vouched_.end() || twin->second.lane.bytes == 0) return false;
  space_.move(twin->second.lane, ordinary, now);
  return true;
}

bool Lanes::pass_on(StreamKey destroyed, StreamKey heir) {
  auto found = streams_.find(destroyed);
  if (found == streams_.end() || found->second.lasting || streams_.contains(heir)) return false;
  auto node = streams_.extract(found);  // the lane keeps its address, which live blocks know
  node.key() = node.mapped().lane.stream = heir;
  streams_.insert(std::move(node));
  return true;
}

Lane& Lanes::out_of_reach(CaptureList open, Lane& own, bool ordered) {
  for (const HeldLane& held : held_) {
    if (&held.lane != &own) continue;
    if (ordered && (open.empty() || open == held.graphs)) return own;
    open.insert(open.end(), held.graphs.begin(), held.graphs.end());
  }
  return held_by(std::move(open), 0);
}

Lane& Lanes::held_by(CaptureList graphs, StreamKey stream) {
  std::ranges::sort(graphs);
  graphs.erase(std::unique(graphs.begin(), graphs.end()), graphs.end());
  for (HeldLane& held : held_)
    if (held.graphs == graphs && held.lane.stream == stream) return held.lane;
  HeldLane& held = held_.emplace_front();
  held.graphs = std::move(graphs);
  held.lane.stream = stream;
  held.lane.held = true;
  return held.lane;
}

void Lanes::release_dead_graphs(Epoch now) {
  for (HeldLane& held : held_)
    if (std::ranges::all_of(held.graphs, is_gone)) space_.move(held.lane, parked, now, now);
}

void Lanes::collect(Epoch finished) {
  for_each_unheld([&](Lane& lane) { space_.move(lane, space_.clean, finished); });
  unlink_empty();
}

void Lanes::unlink_empty() {
  for (Lane** link = &space_.active; Lane* lane = *link;) {
    lane->is_idle = lane->bytes == 0;
    if (lane->is_idle)
      *link = lane->next_active;
    else
      link = &lane->next_active;
  }
}

void Lanes::hand_over(Lane& taker, Epoch epoch) {
  for_each_unheld([&](Lane& lane) {
    if (&lane != &taker) space_.move(lane, taker, epoch);
  });
}

size_t Lanes::awaiting_fence(const Lane& taker) {
  size_t bytes = 0;
  for_each_unheld([&](const Lane& lane) { bytes += &lane == &taker ? 0 : lane.bytes; });
  return bytes;
}

bool Lanes::has_pending_range(size_t size) {
  bool found = false;
  for_each_unheld([&](Lane& lane) {
    for (Zone zone = 0; zone < kZones; ++zone) found |= lane.bins(false, zone).find(size) != nullptr;
  });
  return found;
}

bool Lanes::has_unfenced(const Lane& taker, Epoch now) {
  bool found = false;
  for_each_unheld(
      [&](const Lane& lane) { found |= &lane != &taker && lane.bytes > 0 && lane.last_free == now; });
  return found;
}

size_t Lanes::held_bytes() const {
  size_t bytes = 0;
  for (const HeldLane& held : held_) bytes += held.lane.bytes;
  return bytes;
}

void Lanes::for_each_held(const std::function<void(const Lane&, const std::vector<Span>&)>& visit) const {
  for (const HeldLane& held : held_) {
    if (held.lane.bytes == 0) continue;
    std::vector<Span> bytes;
    for (const Bins& bins : held.lane.by_class)
      bins.for_each(0, [&](const Range* range) { bytes.push_back({range->start, range->size}); });
    visit(held.lane, bytes);
  }
}

bool Lanes::any_graph_is_alive() const {
  return std::ranges::any_of(held_,
                             [](const HeldLane& held) { return !std::ranges::all_of(held.graphs, is_gone); });
}

bool Lanes::has_live_graph(const Lane& lane) const {
  return lane.held && std::ranges::any_of(held_, [&](const HeldLane& held) {
           return &held.lane == &lane && !std::ranges::all_of(held.graphs, is_gone);
         });
}

void Lanes::sweep() {
  unlink_empty();
  std::erase_if(streams_,
                [](const auto& entry) { return !entry.second.lasting && is_empty(entry.second.lane); });
  std::erase_if(vouched_, [](const auto& entry) { return is_empty(entry.second.lane); });
  held_.remove_if([](const HeldLane& held) { return is_empty(held.lane); });
  crowded_at_ = std::max(kRoomyCount, 2 * count());
}

}  // namespace vrampool::core
