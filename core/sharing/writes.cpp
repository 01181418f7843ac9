#include "sharing/writes.hpp"

#include "process/process.hpp"

namespace vrampool::core {

bool Writes::Point::has_finished() const {
  DeviceScope scope(process.driver(), device);
  return process.driver().has_finished(event);
}

void Writes::record(uint64_t send, int device, Stream stream) {
  Driver& driver = process.driver();
  DeviceScope scope(driver, device);
  // What is captured does not run, so there is nothing to follow.
  if (meets_capture(stream, driver)) return;
  auto hold = [this](Point point) {
    return Held(new Point(std::move(point)),
                [this](const Point* dropped) { retire(*std::unique_ptr<const Point>(dropped)); });
  };
  // A plain event is far cheaper, and on an idle stream it is all that is needed.
  Held point = hold({device, driver.record_event(stream), ""});
  if (driver.has_finished(point->event)) return;

  std::lock_guard lock(mutex_);
  if (points_.size() >= next_sweep_) {
    std::erase_if(points_, [](const auto& entry) { return entry.second->has_finished(); });
    next_sweep_ = std::max(kFirstSweep, 2 * points_.size());
  }
  if (std::optional<Point> shared = take_shared(device)) {
    point = hold(*shared);
    driver.record_again(point->event, stream);
  }
  points_[send] = point;
}

Writes::Held Writes::unfinished(uint64_t send) {
  std::lock_guard lock(mutex_);
  auto found = points_.find(send);
  if (found == points_.end()) return nullptr;
  if (!found->second->has_finished()) return found->second;
  points_.erase(found);
  return nullptr;
}

std::optional<Writes::Point> Writes::take_shared(int device) {
  if (auto spare = spare_.extract(device)) return spare.mapped();
  if (shared_count_ == kMostShared) return std::nullopt;
  auto [event, handle] = process.driver().create_shared_event();
  if (!event) return std::nullopt;
  ++shared_count_;
  return Point{device, event, handle};
}

void Writes::retire(const Point& point) {
  if (point.handle.empty()) return process.driver().destroy_event(point.event);
  std::lock_guard lock(mutex_);
  spare_.emplace(point.device, point);
}

}  // namespace vrampool::core
