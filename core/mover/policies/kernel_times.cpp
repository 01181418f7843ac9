#include "mover/policies/kernel_times.hpp"

namespace vrampool::core {
namespace {

constexpr size_t kMostUnderWay = 256, kMostKernels = 1 << 14;
// Another process or a slow thread can spoil any one timing.
constexpr uint32_t kTimingsOnCard = 3;
constexpr double kMostPassesOfOne = 8, kPagingPerTry = 200;
// Most cards are 25 to 80 times as fast as their bus. A low guess lets any kernel try that might do well, and
// keeps one that runs for long from running a hundred times as long.
constexpr double kLeastSpeedOfCard = 16;

}  // namespace

// One kernel may read a thin matrix's partner once, and a large one's many times, so the size counts. But an
// optimizer goes through its blocks in launches of any size, and all of a visit's time belongs together.
uint64_t KernelTimes::key_of(const Launch& launch) const {
  uint64_t key = launch.kernel * 64;
  bool goes_on = launch.newly_visited < launch.off_card && last_key_ / 64 * 64 == key;
  return goes_on ? last_key_ : key + std::bit_width(launch.bytes);
}

bool KernelTimes::is_worth_timing(const Launch& launch) const {
  if (!launch.kernel || launch.bytes <= kLargestSmall || under_way_.size() >= kMostUnderWay) return false;
  auto found = kernels_.find(key_of(launch));
  return launch.off_card > 0 || found == kernels_.end() || found->second.timed_on_card < kTimingsOnCard;
}

void KernelTimes::add(Timing timing) {
  if (kernels_.size() >= kMostKernels) kernels_.clear(), under_way_.clear(), seconds_under_way_ = 0;
  Kernel& kernel = kernels_[last_key_ = timing.key = key_of(timing.launch)];
  kernel.timed_on_card += timing.launch.off_card == 0;
  timing.last_seconds = kernel.last_seconds;
  under_way_.push_back(std::move(timing));
  seconds_under_way_ += kernel.last_seconds;
  ++kernel.under_way;
}

double KernelTimes::collect(Mover& mover) {
  double lost = 0;
  for (; !under_way_.empty(); under_way_.pop_front()) {
    const auto& [launch, start, end, key, last_seconds] = under_way_.front();
    Driver& driver = launch.pool->setting().driver;
    try {
      DeviceScope scope(driver, launch.pool->setting().device);
      if (!driver.has_finished(end)) break;
      double seconds = take_in(under_way_.front(), driver.seconds_between(start, end), mover);
      if (seconds > 0) mover.note_time_on_bus(*launch.pool, seconds);
      lost += seconds;
    } catch (const Error&) {
      // Its context is gone, or the device has failed.
    }
    --kernels_.at(key).under_way;
    seconds_under_way_ = std::max(0.0, seconds_under_way_ - last_seconds);
  }
  return lost;
}

double KernelTimes::take_in(const Timing& timing, double seconds, const Mover& mover) {
  constexpr double kKept = 0.875;
  Kernel& kernel = kernels_.at(timing.key);
  auto bytes = static_cast<double>(timing.launch.bytes),
       off_card = static_cast<double>(timing.launch.off_card);
  std::optional<double>& on_card = kernel.seconds_per_byte_on_card;
  kernel.last_seconds = seconds;
  if (off_card == 0) return on_card = std::min(on_card.value_or(seconds), seconds / bytes), 0;

  seconds -= std::min(seconds, on_card.value_or(0) * bytes);
  bool is_fresh = mover.paging_seconds() >= kernel.is_forgotten_after;
  double kept = is_fresh ? 0 : timing.launch.newly_visited > 0 ? kKept : 1;
  double believed = std::min(seconds, kMostPassesOfOne * off_card * mover.bus_seconds_per_byte());
  kernel.seconds_on_bus = kept * kernel.seconds_on_bus + believed;
  kernel.bytes_on_bus =
      kept * kernel.bytes_on_bus + (is_fresh ? off_card : static_cast<double>(timing.launch.newly_visited));
  kernel.timed_on_bus = is_fresh ? 1 : kernel.timed_on_bus + 1;
  // A slow one gets another try once that costs little.
  kernel.is_forgotten_after =
      mover.paging_seconds() + kPagingPerTry * std::max(seconds, kernel.seconds_on_bus);
  if (on_card) return seconds;
  // Some of it was its own work. It is taken to have read all its bytes equally often.
  double weight = kLeastSpeedOfCard * off_card;
  return std::max(believed, seconds * weight / (weight + bytes - off_card));
}

std::optional<double> KernelTimes::measured_passes_of(const Mover& mover, const Launch& launch) const {
  auto found = kernels_.find(key_of(launch));
  if (found == kernels_.end()) return std::nullopt;
  const Kernel& kernel = found->second;
  // The time of a few bytes is lost in that of the rest.
  if (8 * kernel.bytes_on_bus < static_cast<double>(launch.bytes) ||
      mover.paging_seconds() > kernel.is_forgotten_after)
    return std::nullopt;
  return kernel.seconds_on_bus / kernel.bytes_on_bus / mover.bus_seconds_per_byte();
}

std::optional<double> KernelTimes::passes_of(const Mover& mover, const Launch& launch) const {
  constexpr uint32_t kMostTrusted = 32;
  auto found = kernels_.find(key_of(launch));
  if (found == kernels_.end()) return std::nullopt;
  const Kernel& kernel = found->second;
  std::optional<double> measured = measured_passes_of(mover, launch);
  // Launches run ahead of their timings, and a wrong guess must not go for all of them.
  if (kernel.under_way > (measured ? std::min(kernel.timed_on_bus, kMostTrusted) : 0)) return std::nullopt;
  if (measured) return measured;
  if (!kernel.seconds_per_byte_on_card) return std::nullopt;
  return kLeastSpeedOfCard * *kernel.seconds_per_byte_on_card / mover.bus_seconds_per_byte();
}

}  // namespace vrampool::core
