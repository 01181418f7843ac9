// Allocating and freeing with observers or guards. The fast path knows of neither.
#include "pool/pool.hpp"

namespace vrampool::core {

void Pool::add_observer(Observer& observer) {
  Lock lock(lock_);
  observers_.push_back(&observer);
  note_observers();
  if (ledger_.reserved > 0) observer.reserved({setting_.kind, setting_.device, 0, ledger_.reserved});
  std::vector<const Range*> live;
  blocks_.for_each([&](const Range* block) {
    if (block->state == Range::State::live) live.push_back(block);
  });
  std::ranges::sort(live, {}, &Range::start);  // so that a replay lays them out alike
  for (const Range* block : live) observer.found(event_for(block));
}

void Pool::remove_observer(Observer& observer) {
  Lock lock(lock_);
  std::erase(observers_, &observer);
  note_observers();
}

void Pool::note_observers() {
  bool is_plain = observers_.empty() && !guards_;
  usual_sizes_.store(is_plain ? kLargestRequest : 0, std::memory_order_relaxed);
  wants_lines_ = guards_ || std::ranges::any_of(observers_, &Observer::wants_lines);
}

PoolEvent Pool::event_for(const Range* block) const {
  Block seen = as_seen(block);
  return {setting_.kind, setting_.device, seen.start, seen.size, block->owner, block->lane->stream};
}

Address Pool::allocate_unusual(Request request) {
  if (request.size == 0) return 0;
  std::string line = wants_lines_ ? setting_.find_line(request.may_take_gil) : "";
  bool capturing = is_capturing(request.stream);
  std::shared_ptr<Capture> capture;
  StreamKey key = capturing            ? observe_capturing(request.stream, &capture).key
                  : is_device_memory() ? key_of(request.stream, driver_)
                                       : 0;

  Lock lock(lock_);
  // As the fast path would place it, so that observing changes nothing.
  Lane& lane = capture ? lanes_.of_capture(capture, key) : lane_for(key);
  PoolEvent event{setting_.kind, setting_.device, 0, request.size, request.owner, lane.stream, line};
  try {
    if (request.size > kLargestRequest) report_shortage(request.size, request.owner);
    event.start = serve(lock, request, lane);
  } catch (const Error&) {
    for (Observer* observer : observers_) observer->failed(event);
    throw;
  }
  for (Observer* observer : observers_) observer->allocated(event);
  lock.unlock();

  // A graph would replay the filling, and its block can't be checked while the graph may still run.
  if (guards_ && !capturing) {
    try {
      DeviceScope scope(driver_, context_device_);
      guards_->arm({event.kind, event.device, event.start, event.size, event.owner, line}, request.stream);
    } catch (...) {
      free(event.start, StreamRef{});
      throw;
    }
  }
  return event.start;
}

void Pool::check_guards(Address start) {
  Lock lock(lock_);
  const Range* block = find_live(start, Match::start);
  if (!block) return;
  bool is_lent = loans_.contains(block);
  lock.unlock();
  DeviceScope scope(driver_, context_device_);
  guards_->check(start, !is_lent);
}

void Pool::recount() {
  size_t bytes = supply_ ? supply_->reserved() : 0;
  if (bytes == ledger_.reserved) return;
  ledger_.set_reserved(bytes);
  for (Observer* observer : observers_) observer->reserved({setting_.kind, setting_.device, 0, bytes});
}

}  // namespace vrampool::core
