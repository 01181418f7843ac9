#include "process/work_log.hpp"

#include "process/mark.hpp"

namespace vrampool::core {

WorkLog::Reader::Reader(int device, Address start, size_t size) : device_(device) {
  WorkLog& log = process.work_log;
  std::lock_guard lock(log.mutex_);
  bytes_ = log.readers_.emplace(start, size);
  log.longest_read_ = std::max(log.longest_read_, size);
  era_ = ++log.era_;
  log.is_kept_ = true;
}

WorkLog::Reader::~Reader() {
  if (process.is_forked()) return;
  WorkLog& log = process.work_log;
  std::lock_guard lock(log.mutex_);
  log.readers_.erase(bytes_);
  if (!log.readers_.empty()) return;
  log.is_kept_ = false;
  log.last_eras_.clear();
  log.ends_by_era_.clear();
}

std::vector<std::shared_ptr<Mark>> WorkLog::Reader::until_now() const {
  WorkLog& log = process.work_log;
  log.let_go_of(std::nullopt);
  std::vector<std::shared_ptr<Mark>> ends;
  std::lock_guard lock(log.mutex_);
  for (auto next = log.ends_by_era_.lower_bound(era_); next != log.ends_by_era_.end(); ++next)
    ends.push_back(next->second);
  if (log.era_of_unplaced_ >= era_ || !process.is_watched())
    ends.push_back(std::make_shared<Mark>(device_, std::nullopt));
  return ends;
}

bool WorkLog::is_kept_for_any(std::span<const Address> addresses) {
  std::lock_guard lock(mutex_);
  return std::ranges::any_of(addresses, [&](Address address) {
    return std::any_of(readers_.lower_bound(address - std::min(address, longest_read_)),
                       readers_.upper_bound(address),
                       [&](auto bytes) { return address - bytes.first < bytes.second; });
  });
}

void WorkLog::note(std::optional<Stream> stream) noexcept {
  std::lock_guard lock(mutex_);
  if (readers_.empty()) return;
  try {
    Driver& driver = process.driver();
    bool may_be_capturing = process.captures().may_be_open();
    if (stream && may_be_capturing && is_capturing({*stream, StreamRef::Life::passing}, driver)) return;
    // A later call could not name a default stream of this thread or context, nor one that joins a capture.
    bool is_fleeting = driver.notice_context() != 0 || stream == kPerThreadStream || may_be_capturing;
    if (!stream)
      era_of_unplaced_ = era_;
    else if (is_fleeting)
      record_end({*stream, driver.current_device()}, era_);
    else
      last_eras_[{*stream, driver.current_device()}] = era_;
  } catch (const std::exception&) {
    era_of_unplaced_ = era_;
  }
}

void WorkLog::let_go_of(std::optional<Stream> stream) noexcept {
  if (!is_kept()) return;
  std::lock_guard lock(mutex_);
  std::erase_if(last_eras_, [&](const auto& entry) {
    return (!stream || entry.first.stream == *stream) && (record_end(entry.first, entry.second), true);
  });
}

void WorkLog::record_end(OnDevice place, uint64_t era) noexcept try {
  if (ends_by_era_.size() >= crowded_at_) {
    std::erase_if(ends_by_era_, [](const auto& end) { return end.second->has_finished(); });
    crowded_at_ = 2 * ends_by_era_.size() + 16;
  }
  ends_by_era_.emplace(era, std::make_shared<Mark>(place.device, place.stream));
} catch (const std::exception&) {
  era_of_unplaced_ = std::max(era_of_unplaced_, era);
}

}  // namespace vrampool::core
