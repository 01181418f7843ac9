#include "order/fences.hpp"

#include <algorithm>

namespace vrampool::core {

std::shared_ptr<const Fence> Fences::record() {
  auto fence = std::make_shared<Fence>();
  fence->epoch = now_;
  int devices = driver_.device_count();
  fence->events.reserve(devices);
  bool recorded = captures_.unless_open([&] {
    for (int device = 0; device < devices; ++device) {
      if (!driver_.has_context(device)) continue;
      DeviceScope scope(driver_, device);
      fence->events.emplace_back(driver_, driver_.record_device_event());
    }
  });
  if (!recorded || std::ranges::any_of(fence->events, [](Event event) { return event == 0; })) return nullptr;
  if (in_flight_.size() == kMostInFlight) in_flight_.pop_back();
  in_flight_.push_back(fence);
  ++now_;
  return fence;
}

void Fences::poll() {
  auto has_finished = [&](Event event) { return driver_.has_finished(event); };
  for (; !in_flight_.empty() && std::ranges::all_of(in_flight_.front()->events, has_finished);
       in_flight_.pop_front())
    note_finished(in_flight_.front()->epoch);
}

bool await_queued_work(Driver& driver, Captures& captures) {
  std::shared_ptr<const Fence> everything = Fences(driver, captures).record();
  if (everything) everything->wait_on_host(driver);
  return everything != nullptr;
}

}  // namespace vrampool::core
