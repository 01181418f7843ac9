// Which streams have been given work since some moment, so that a wait can leave the others alone. It is kept
// only while someone needs it, and an event is recorded only when a handle can't be kept.
#pragma once

#include <map>
#include <mutex>

#include "driver/driver.hpp"

namespace vrampool::core {

class Mark;

class WorkLog {
 public:
  // For the work that may use these bytes, which is all that is queued from now on.
  class Reader {
   public:
    Reader(int device, Address start, size_t size);
    Reader(const Reader&) = delete;
    ~Reader();
    // Throws if it would have to cover a whole device during a capture.
    std::vector<std::shared_ptr<Mark>> until_now() const;

   private:
    int device_;
    uint64_t era_;
    std::multimap<Address, size_t>::iterator bytes_;
  };

  bool is_kept() const { return is_kept_.load(std::memory_order_relaxed); }
  bool is_kept_for_any(std::span<const Address> addresses);

  // After a call has queued work, in that call's context. With no stream, it may be on any.
  void note(std::optional<Stream> stream) noexcept;
  // Before a stream dies, or takes work that no reader should wait for. With none, for all.
  void let_go_of(std::optional<Stream> stream) noexcept;

 private:
  struct OnDevice {
    Stream stream;
    int device;
    auto operator<=>(const OnDevice&) const = default;
  };

  void record_end(OnDevice place, uint64_t era) noexcept;

  std::atomic<bool> is_kept_ = false;
  std::mutex mutex_;
  uint64_t era_ = 0;              // each reader begins one
  uint64_t era_of_unplaced_ = 0;  // the last with work that has neither a handle nor an event
  std::multimap<Address, size_t> readers_;
  std::map<OnDevice, uint64_t> last_eras_;
  std::multimap<uint64_t, std::shared_ptr<Mark>> ends_by_era_;
  size_t crowded_at_ = 0, longest_read_ = 0;
};

}  // namespace vrampool::core
