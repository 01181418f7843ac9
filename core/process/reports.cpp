#include "process/reports.hpp"

#include <list>

#include "process/process.hpp"

namespace vrampool::core::reports {
namespace {

constexpr size_t kMostRemembered = 64;

struct Destroyed {
  int device;
  Stream handle;
  StreamKey key;
  OwnedEvent end;  // 0 if it had no work left
};

std::mutex mutex;
auto& destroyed = *new std::list<Destroyed>;

StreamKey key_of_handle(Stream stream) {
  return key_of({stream, StreamRef::Life::passing}, process.driver());
}

// A stream that the driver fails on still gives its blocks back after a fence.
void remember_for_heir(Stream stream) noexcept try {
  process.for_each_pool([&](Pool& pool) {
    Driver& driver = process.driver();
    if (!pool.setting().is_device_memory() || stream <= kPerThreadStream || driver.is_capturing(stream))
      return;
    StreamKey key = key_of_handle(stream);
    if (!pool.has_lane_for(key)) return;
    int device = pool.setting().device;
    DeviceScope scope(driver, device);
    OwnedEvent end(driver, driver.is_idle(stream) ? 0 : driver.record_event(stream));
    std::lock_guard lock(mutex);
    if (destroyed.size() == kMostRemembered) destroyed.pop_front();
    destroyed.push_back({device, stream, key, std::move(end)});
  });
} catch (const std::exception&) {
}

void let_go_of(std::optional<Stream> stream) {
  process.work_log.let_go_of(stream);
  process.for_each_pool([&](Pool& pool) { pool.forget_handle(stream); });
}

}  // namespace

void after_creating_stream(Stream stream) noexcept try {
  Driver& driver = process.driver();
  auto has_finished = [&](const Destroyed& one) {
    return !one.end || (DeviceScope(driver, one.device), driver.has_finished(one.end));
  };
  for (;;) {
    std::unique_lock lock(mutex);
    auto found = std::ranges::find_if(
        destroyed, [&](const Destroyed& one) { return one.handle == stream && has_finished(one); });
    if (found == destroyed.end()) return;
    auto [device, key] = std::pair(found->device, found->key);
    destroyed.erase(found);
    lock.unlock();
    if (process.pool(Kind::device, device).pass_blocks_on(key, key_of_handle(stream))) return;
  }
} catch (const std::exception&) {
}

void destroy_stream(Stream stream, const std::function<void()>& destroy) {
  let_go_of(stream);
  remember_for_heir(stream);
  process.captures().end_watched(stream, true, destroy);
}

void begin_capture(Stream stream, int device, uintptr_t context, const std::function<bool()>& begin) {
  // Neither can record an event once it has begun.
  process.work_log.let_go_of(std::nullopt);
  process.for_each_pool([](Pool& pool) { pool.fence_ahead(); });
  process.captures().begin_watched(stream, device, context, begin);
}

void end_capture(Stream stream, const std::function<void()>& end) {
  process.has_driver() ? process.captures().end_watched(stream, false, end) : end();
}

void before_ending_context() { let_go_of(std::nullopt); }

}  // namespace vrampool::core::reports
