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

// A forked child must not touch its parent's driver.
AccessOrder::~AccessOrder() {
  if (process.is_forked()) new auto(std::move(accesses_));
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

void AccessOrder::end(StreamRef stream, bool wrote) {
  Driver& driver = process.driver();
  refuse_in_capture(stream);
  DeviceScope scope(driver, device_);
  StreamKey key = key_of(stream, driver);
  auto known = accesses_.find(key);
  if (known != accesses_.end() && stream.is_named()) {
    driver.record_again(known->second.event, stream.handle);
  } else {
    Access fresh{{driver, record(stream)}, known != accesses_.end() && known->second.wrote};
    std::erase_if(accesses_,
                  [&](const auto& one) { return one.first != key && driver.has_finished(one.second.event); });
    accesses_.erase(key);
    known = accesses_.emplace(key, std::move(fresh)).first;
  }
  // A read's event now stands for this stream's earlier write too.
  known->second.wrote |= wrote;
  // A write began after all the others, so its event covers them.
  if (wrote) std::erase_if(accesses_, [&](const auto& one) { return one.first != key; });
}

}  // namespace vrampool::core
