#include "order/captures.hpp"

#include <algorithm>

namespace vrampool::core {

void Captures::begin_watched(Stream stream, int device, uintptr_t context,
                             const std::function<bool()>& begin) {
  auto capture = std::make_shared<Capture>();
  capture->device = device;
  capture->first_stream = stream;
  capture->thread = std::this_thread::get_id();
  capture->context = context;
  std::lock_guard lock(mutex_);
  open_.reserve(open_.size() + 1);
  if (!begin()) return;
  open_.push_back(capture);
  alert_ = true;
  ++seen_ever_;
  capture->id = driver_.capture_id(stream);
}

void Captures::end_watched(Stream stream, bool destroys_stream, const std::function<void()>& end) {
  std::unique_lock lock(mutex_);
  auto found = std::ranges::find_if(open_, [&](const auto& capture) {
    return capture->is_watched() && capture->first_stream == stream &&
           (stream != kPerThreadStream || capture->thread == std::this_thread::get_id());
  });
  if (found == open_.end()) return lock.unlock(), end();
  // Most captures hold none of the pool's memory, and their graphs are left as they are.
  if (found->use_count() > 1) {
    try {
      if (driver_.capture_id(stream) == 0)
        (*found)->graph_is_gone = true;
      else
        driver_.when_graph_is_gone(stream, [capture = *found] { capture->graph_is_gone = true; });
    } catch (const std::exception&) {
      // Its blocks stay out of reach, which is safe.
    }
  }
  end();
  if (destroys_stream || !driver_.is_capturing(stream)) open_.erase(found);
  update_alert();
}

void Captures::end_watched_in(uintptr_t ended_context) {
  std::lock_guard lock(mutex_);
  std::erase_if(open_, [&](const auto& capture) {
    return capture->is_watched() && capture->context == ended_context && (capture->graph_is_gone = true);
  });
  update_alert();
}

void Captures::await_those_of_other_threads() {
  constexpr int kMostMilliseconds = 100;
  auto is_of_another = [](const auto& capture) {
    return capture->is_watched() && capture->thread != std::this_thread::get_id();
  };
  for (int waited = 0; waited < kMostMilliseconds; ++waited) {
    if (std::lock_guard lock(mutex_); std::ranges::none_of(open_, is_of_another)) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

CaptureList Captures::open() {
  std::lock_guard lock(mutex_);
  drop_ended();
  return open_;
}

std::shared_ptr<Capture> Captures::notice(StreamRef stream, int device) {
  std::lock_guard lock(mutex_);
  if (stream.handle <= kLegacyStream || !driver_.is_capturing(stream.handle)) return nullptr;
  DeviceScope scope(driver_, device);
  uint64_t id = driver_.capture_id(stream.handle);
  if (id == 0) return nullptr;
  if (auto known = std::ranges::find(open_, id, &Capture::id); known != open_.end()) return *known;

  auto capture = std::make_shared<Capture>();
  capture->id = id;
  capture->device = device;
  capture->first_stream = stream.handle;
  open_.reserve(open_.size() + 1);
  driver_.when_graph_is_gone(stream.handle, [capture] { capture->graph_is_gone = true; });
  capture->witness = driver_.create_stream();
  open_.push_back(capture);
  alert_ = true;
  ++seen_ever_;
  // A fork and a join with nothing between them add no node to the graph.
  order_streams(driver_, stream.handle, capture->witness);
  order_streams(driver_, capture->witness, stream.handle);
  return capture;
}

void Captures::drop_ended() {
  std::erase_if(open_, [&](const std::shared_ptr<Capture>& capture) {
    if (capture->is_watched()) return false;
    DeviceScope scope(driver_, capture->device);
    if (driver_.is_capturing(capture->witness)) return false;
    driver_.destroy_stream(capture->witness);
    return true;
  });
  update_alert();
}

}  // namespace vrampool::core
