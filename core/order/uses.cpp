#include "order/uses.hpp"

#include <algorithm>

namespace vrampool::core {

bool Uses::add(const Range* block, const Use& use) {
  std::vector<Use>& uses = of_live_[block];
  auto later = std::ranges::lower_bound(uses, use.id, {}, &Use::id);
  if (later == uses.end() || later->id != use.id)
    uses.insert(later, use);
  else
    later->outlasts_block |= use.outlasts_block;
  return uses.size() <= kMostStreams;
}

void Uses::forget_handle(std::optional<Stream> stream) {
  for (auto& [block, uses] : of_live_)
    for (Use& use : uses) use.outlasts_block &= stream ? use.handle != *stream : use.handle <= kLegacyStream;
}

void Uses::keep(Range* block, Epoch now) {
  const std::vector<Use>& uses = of_live_.at(block);
  Group group{block->lane->stream, {}};
  for (const Use& use : uses) {
    group.streams.push_back(use.id);
    streams_.try_emplace(use.id, Progress{serial_, serial_});
  }
  groups_[std::move(group)].push_back({block, serial_ + 1, now});

  ++serial_;
  ++count_;
  bytes_ += block->size;
  last_free_ = now;
  block->state = Range::State::awaiting_streams;
  for (const Use& use : uses) {
    streams_.at(use.id).wanted = serial_;
    if (use.outlasts_block) mark(use);
  }
  forget(block);
}

bool Uses::wants_mark(Use::Id id) const {
  auto stream = streams_.find(id);
  return stream != streams_.end() && stream->second.marked() < stream->second.wanted;
}

void Uses::mark(const Use& use) noexcept try {
  if (!wants_mark(use.id)) return;
  // A default stream's handle would mean that of the caller's context.
  if (use.id.device >= 0 && driver_.notice_context() != 0) return;
  std::optional<DeviceScope> scope;
  if (use.id.device >= 0) scope.emplace(driver_, use.id.device);
  captures_.unless_open([&] {
    if (meets_capture(use.handle, driver_)) return;
    Progress& stream = streams_.at(use.id);
    if (driver_.is_idle(use.handle)) {
      stream.markers.clear();
      stream.finished = serial_;
      return;
    }
    OwnedEvent event(driver_, driver_.record_event(use.handle));
    stream.markers.push_back({serial_, std::make_shared<OwnedEvent>(std::move(event))});
  });
} catch (const std::exception&) {
}

size_t Uses::bytes_for(const Lane& lane) const {
  size_t bytes = 0;
  for (auto group = groups_.lower_bound({lane.stream, {}});
       group != groups_.end() && group->first.lane == lane.stream; ++group)
    for (const Freed& freed : group->second) bytes += freed.block->size;
  return bytes;
}

template <class Reached>
auto Uses::least(const Group& group, Reached reached) const -> Serial {
  Serial serial = serial_;
  for (Use::Id id : group.streams)
    if (auto stream = streams_.find(id); stream != streams_.end())
      serial = std::min(serial, std::invoke(reached, stream->second));
  return serial;
}

template <class Ready>
void Uses::release_while(std::deque<Freed>& blocks, Ready ready, const PutBack& put_back) {
  for (; !blocks.empty() && ready(blocks.front()); blocks.pop_front()) {
    --count_;
    bytes_ -= blocks.front().block->size;
    put_back(blocks.front().block);
  }
}

void Uses::release_finished(const PutBack& put_back) {
  for (auto& [id, stream] : streams_)
    for (auto& markers = stream.markers; !markers.empty() && driver_.has_finished(*markers.front().event);
         markers.pop_front())
      stream.finished = markers.front().serial;
  for (auto& [group, blocks] : groups_) {
    Serial finished = least(group, &Progress::finished);
    release_while(blocks, [&](const Freed& freed) { return freed.serial <= finished; }, put_back);
  }
  tidy();
}

void Uses::release_up_to(Epoch epoch, const PutBack& put_back) {
  for (auto& [group, blocks] : groups_)
    release_while(blocks, [&](const Freed& freed) { return freed.epoch <= epoch; }, put_back);
  tidy();
}

bool Uses::release_after(const Lane& lane, size_t bytes, const std::function<void(SharedEvents)>& await,
                         const PutBack& put_back) {
  std::pair<const Group, std::deque<Freed>>* oldest = nullptr;
  for (auto& entry : groups_) {
    auto& [group, blocks] = entry;
    if (group.lane != lane.stream || blocks.empty()) continue;
    if (blocks.front().serial > least(group, &Progress::marked)) continue;
    if (!oldest || blocks.front().serial < oldest->second.front().serial) oldest = &entry;
  }
  if (!oldest) return false;

  auto& [group, blocks] = *oldest;
  Serial marked = least(group, &Progress::marked), last = 0;
  for (auto freed = blocks.begin(); freed != blocks.end() && freed->serial <= marked && bytes > 0; ++freed) {
    last = freed->serial;
    bytes -= std::min(bytes, freed->block->size);
  }
  SharedEvents events;
  for (Use::Id id : group.streams)
    if (auto stream = streams_.find(id); stream != streams_.end() && stream->second.finished < last)
      events.push_back(std::ranges::lower_bound(stream->second.markers, last, {}, &Marker::serial)->event);
  await(std::move(events));
  if (put_back) release_while(blocks, [&](const Freed& freed) { return freed.serial <= last; }, put_back);
  return true;
}

// Drops the events and streams that no block waits for any more.
void Uses::tidy() {
  std::erase_if(groups_, [](const auto& entry) { return entry.second.empty(); });
  Serial oldest = serial_ + 1;
  for (const auto& [group, blocks] : groups_) oldest = std::min(oldest, blocks.front().serial);
  for (auto& [id, stream] : streams_)
    while (!stream.markers.empty() && stream.markers.front().serial < oldest) stream.markers.pop_front();
  std::erase_if(streams_, [&](const auto& entry) {
    return entry.second.wanted < oldest || entry.second.wanted <= entry.second.finished;
  });
  due_at_ = std::max(kFirstDue, 2 * count_);
}

}  // namespace vrampool::core
