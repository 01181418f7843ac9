// Orders the accesses to one piece of device memory across streams: a read follows the last write, and a
// write follows everything. Native because it is on the microsecond path of persistent variables.
#include <map>

#include "bindings.hpp"

namespace vrampool::python {
namespace {

// Its owner's lock keeps calls apart.
class AccessOrder {
 public:
  explicit AccessOrder(int device) : device_(device) {}
  AccessOrder(const AccessOrder&) = delete;
  ~AccessOrder() {
    if (!process.has_driver()) return;
    for (const auto& [stream, access] : accesses_) process.driver().destroy_event(access.event);
  }

  // With no stream, the host waits.
  void begin(std::optional<Stream> stream, bool writes) {
    Driver& driver = process.driver();
    refuse_in_capture(stream);
    StreamKey key = key_of(stream_of(stream), driver);
    for (const auto& [other, access] : accesses_) {
      if ((stream && other == key) || !(writes || access.wrote)) continue;
      DeviceScope scope(driver, device_);
      if (stream)
        driver.wait_on_stream(*stream, access.event);
      else if (!driver.has_finished(access.event))
        wait_without_gil([&] { driver.wait_on_host(access.event); });
    }
  }

  // With no stream, the access may have been on any.
  void end(std::optional<Stream> stream, bool wrote) {
    Driver& driver = process.driver();
    refuse_in_capture(stream);
    DeviceScope scope(driver, device_);
    StreamKey key = key_of(stream_of(stream), driver);
    auto known = accesses_.find(key);
    if (known != accesses_.end() && stream) {
      driver.record_again(known->second.event, *stream);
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

 private:
  struct Access {
    Event event = 0;
    bool wrote = false;
  };

  // Replays of the graph would go unseen, and the two sides would drift apart.
  [[noreturn]] static void refuse_capture() {
    throw Error(VRAMPOOL_DRIVER_ERROR, "a persistent variable can't be opened or closed in a graph capture");
  }
  static void refuse_in_capture(std::optional<Stream> stream) {
    bool capturing = stream ? *stream > kLegacyStream && process.driver().is_capturing(*stream)
                            : process.captures().may_be_open() && !process.captures().open().empty();
    if (capturing) refuse_capture();
  }

  static Event record(std::optional<Stream> stream) {
    if (stream) return process.driver().record_event(*stream);
    Event event = process.captures().record_device_event();
    if (!event) refuse_capture();
    return event;
  }

  template <class Doomed>
  void drop_if(Doomed doomed, StreamKey spared) {
    std::erase_if(accesses_, [&](const auto& entry) {
      if (entry.first == spared || !doomed(entry.second)) return false;
      process.driver().destroy_event(entry.second.event);
      return true;
    });
  }

  int device_;
  std::map<StreamKey, Access> accesses_;  // each stream's latest
};

}  // namespace

void bind_access_order(nb::module_& module) {
  nb::class_<AccessOrder>(module, "AccessOrder")
      .def(nb::init<int>())
      .def("begin", &AccessOrder::begin, "stream"_a.none(), "writes"_a)
      .def("end", &AccessOrder::end, "stream"_a.none(), "wrote"_a);
}

}  // namespace vrampool::python
