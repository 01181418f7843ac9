#include "process/default_pool.hpp"

#include "process/process.hpp"

namespace vrampool::core {
namespace {

class DefaultPools final : public Provider {
 public:
  explicit DefaultPools(WaitWrapper wrap_wait) : Provider(Cost::cache), wrap_wait_(wrap_wait) {
    process.pressure.add(*this);
  }

  bool give(const Demand& demand) override try {
    for (int device = 0; device < Process::kMostDevices; ++device)
      if ((devices >> device & 1) && (demand.device == device || demand.device == Demand::kEveryDevice))
        wrap_wait_([&] { trim_default_pool(device, true); });
    return true;
  } catch (const std::exception&) {
    if (!demand.is_shortage) throw;
    return false;  // the pool is about to try again, and reports what stands in its way
  }

  std::atomic<uint64_t> devices = 0;  // a bit for each

 private:
  WaitWrapper wrap_wait_;
};

}  // namespace

DefaultPoolUsage default_pool_usage(int device) {
  DeviceScope scope(process.driver(), process.resolve(device));
  return process.driver().default_pool_usage(device);
}

bool trim_default_pool(int device, bool wait) {
  Driver& driver = process.driver();
  DeviceScope scope(driver, process.resolve(device));
  auto [reserved, in_use] = driver.default_pool_usage(device);
  if (reserved <= in_use) return true;

  // The long wait is made on an event, since the trim itself keeps every pool from fencing.
  OwnedEvent queued_work(driver, process.captures().record_device_event());
  if (!queued_work || !(wait || driver.has_finished(queued_work))) return false;
  driver.wait_on_host(queued_work);
  return process.captures().unless_open([&] { driver.trim_default_pool(device); });
}

void trim_default_pool_when_short(int device, WaitWrapper wrap_wait) {
  static auto* pools = new DefaultPools(wrap_wait);
  pools->devices |= uint64_t{1} << process.resolve(device);
}

}  // namespace vrampool::core
