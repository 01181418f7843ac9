#include "transfer/access_order.hpp"

namespace vrampool::core {
namespace {

// Replays of the graph would go unseen, and the two sides would drift apart.
[[noreturn]] void refuse_capture() {
  throw Error(VRAMPOOL_DRIVER_ERROR, "a persistent variable can't be opened or closed in a graph capture");
}

void refuse_in_capture(StreamRef stream) {
  bool capturing = stream.is_named() ? is_capturing(stream, process.driver())
                                     : process.captures().may_be_open() && !process.captures().open().empty();
  if (capturing) refuse_capture();
}

Event record(StreamRef stream) {
  if (stream.is_named()) return process.driver().record_event(stream.handle);
  Event event = process.captures().record_device_event();
  if (!event) refuse_capture();
  return event;
}

}  // namespace

AccessOrder::~AccessOrder() {
  if (!process.has_driver()) return;
  for (const auto& [stream, access] : accesses_) process.driver().destroy_event(access.event);
}

void AccessOrder::begin(StreamRef stream, bool writes, WaitWrapper wrap_wait) {
  Driver& driver = process.driver();
  refuse_in_capture(stream);
  if (process.residency.is_asleep()) wrap_wait([] { Work(); });
  StreamKey key = key_of(stream, driver);
  for (const auto& [other, access] : accesses_) {
    if ((stream.is_named() && other == key) || !(writes || access.wrote)) continue;
    DeviceScope scope(driver, device_);
    if (stream.is_named())
      driver.wait_on_stream(stream.handle, access.event);
    else if (!driver.has_finished(access.event))
      wrap_wait([&] { driver.wait_on_host(access.event); });
  }
}

template <class Doomed>
void AccessOrder::drop_if(Doomed doomed, StreamKey spared) {
  std::erase_if(accesses_, [&](const auto& entry) {
    if (entry.first == spared || !doomed(entry.second)) return false;
    process.driver().destroy_event(entry.second.event);
    return true;
  });
}

void AccessOrder::end(StreamRef stream, bool wrote) {
  Driver& driver = process.driver();
  refuse_in_capture(stream);
  DeviceScope scope(driver, device_);
  StreamKey key = key_of(stream, driver);
  auto known = accesses_.find(key);
  if (known != accesses_.end() && stream.is_named()) {
    driver.record_again(known->second.event, stream.handle);
  } else {
    Event event = record(stream);
    drop_if([&](const Access& access) { return driver.has_finished(access.event); }, key);
    known = accesses_.try_emplace(key).first;
    if (Event old = std::exchange(known->second.event, event)) driver.destroy_event(old);
  }
  // A read's event now stands for this stream's earlier write too.
  known->second.wrote |= wrote;
  // A write began after all the others, so its event covers them.
  if (wrote) drop_if([](const Access&) { return true; }, key);
}

}  // namespace vrampool::core
