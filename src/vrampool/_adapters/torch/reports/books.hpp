// PyTorch's statistics and its cap, which span two allocators. The pool counts a private pool's segments, and
// the native allocator the tensors in them. The native one also has memory outside the pool: from before
// install(), from a user's own allocator, and in expandable segments.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "vrampool/detail/torch_hooks.hpp"

namespace vrampool {

namespace caching = c10::cuda::CUDACachingAllocator;

// Its mutex comes after the native allocator's and before the pool's lock, and never waits for the GIL.
class TorchBooks {
 public:
  using Device = c10::DeviceIndex;
  struct Totals {
    int64_t bytes, blocks, reserved;
  };

  explicit TorchBooks(TorchHooks& hooks) : hooks_(hooks) {}

  // Once the native allocator has started, which may be long ago.
  void open(caching::CUDAAllocator& native, int device_count) {
    caching::SnapshotInfo earlier = native.snapshot({0, 0}, false);
    for (Device device = 0; device < device_count; ++device) {
      set_fraction(device, native.getMemoryFraction(device));
      caching::DeviceStats stats = native.getDeviceStats(device);
      if (stats.reserved_bytes[0].peak == 0) continue;
      std::lock_guard lock(mutex_);
      Account& account = accounts_[device];
      account.peak = {stats.allocated_bytes[0].peak, stats.allocation[0].peak, stats.reserved_bytes[0].peak};
      account.outside = stats.reserved_bytes[0].current;
      // This makes the device's pool, and so opens it to peers, which PyTorch asks for only once.
      hooks_.set_limit(device, account.cap_for_pool());
      has_dead_cache_ = true;
      for (const caching::SegmentInfo& segment : earlier.segments)
        for (const caching::BlockInfo& block : segment.blocks)
          if (segment.device == device && block.allocated) account.add_native_tensor(block.requested_size, 1);
    }
    native.attachAllocatorTraceTracker([this](const caching::TraceEntry& entry) { follow(entry); });
  }

  // Null if the pool is out of memory. Asks providers, so no lock may be held.
  void* take_segment(size_t size, Device device) {
    apply_cap(device);
    (void(std::lock_guard(mutex_)), note_peaks(device));
    void* segment = hooks_.allocate_segment(size, device);
    if (!segment) return nullptr;
    std::lock_guard lock(mutex_);
    accounts_[device].segment_bytes.increase(size);
    accounts_[device].segments.increase(1);
    return segment;
  }

  // False if it is not the pool's.
  bool give_back_segment(void* segment, Device device) {
    TorchBlock block = hooks_.block_at(segment, false);
    if (!block.start) return false;
    std::lock_guard lock(mutex_);
    note_peaks(device);
    hooks_.free_segment(segment, device);
    accounts_[device].segment_bytes.decrease(block.size);
    accounts_[device].segments.decrease(1);
    hooks_.reset_peaks(device);  // the pool's peak had the segment in it
    return true;
  }

  void set_fraction(Device device, double fraction) {
    size_t cap = fraction < 1 ? static_cast<size_t>(fraction * hooks_.capacity(device)) : kNoCap;
    std::lock_guard lock(mutex_);
    accounts_[device].fraction = fraction;
    if (std::exchange(accounts_[device].cap, cap) != cap) accounts_[device].cap_is_due = true;
  }

  double fraction(Device device) {
    std::lock_guard lock(mutex_);
    return accounts_[device].fraction;
  }

  // What the cap leaves the native allocator, which counts the segments but not the pool's tensors.
  double fraction_for_native(Device device) {
    std::lock_guard lock(mutex_);
    const Account& account = accounts_[device];
    if (account.cap == kNoCap) return 1;
    double tensors = static_cast<double>(hooks_.usage(device).bytes.now) - account.segment_bytes.current;
    return std::clamp(account.fraction - tensors / hooks_.capacity(device), 0.0, account.fraction);
  }

  // Tells the pool what the cap leaves it, if that has changed. It waits for a request, since the settings
  // cap every device, and a device that is not used must not get a pool.
  bool apply_cap(Device device) {
    Account& account = accounts_[device];
    if (!account.cap_is_due.load(std::memory_order_relaxed)) [[likely]]
      return false;
    std::lock_guard lock(mutex_);
    hooks_.set_limit(device, account.cap_for_pool());
    account.cap_is_due = false;
    return true;
  }

  std::optional<size_t> cap(Device device) {
    std::lock_guard lock(mutex_);
    return accounts_[device].cap == kNoCap ? std::nullopt : std::optional(accounts_[device].cap);
  }

  bool cap_allows(Device device, size_t size) {
    std::lock_guard lock(mutex_);
    return hooks_.usage(device).bytes.now + size <= accounts_[device].cap_for_pool();
  }

  bool growth_passes_cap(Device device, size_t size) {
    std::lock_guard lock(mutex_);
    return hooks_.usage(device).reach.now + size > accounts_[device].cap_for_pool();
  }

  size_t outside(Device device) {
    std::lock_guard lock(mutex_);
    return std::max<int64_t>(accounts_[device].outside, 0);
  }

  bool native_has_memory() {
    std::lock_guard lock(mutex_);
    return std::ranges::any_of(accounts_,
                               [](const Account& a) { return a.outside + a.segments.current > 0; });
  }

  // Tensors from before install() have left memory in the native allocator, which nobody will ask for again.
  bool has_dead_cache() const { return has_dead_cache_.load(std::memory_order_relaxed); }
  void note_drained() { has_dead_cache_ = false; }

  Totals totals(Device device) {
    std::lock_guard lock(mutex_);
    return accounts_[device].totals(hooks_.usage(device), &TorchAmount::now);
  }

  void count_shortage(Device device, bool is_rejection) {
    std::lock_guard lock(mutex_);
    ++accounts_[device].shortages;
    accounts_[device].rejections += is_rejection;
  }

  // Adds the pool to the native allocator's statistics.
  void complete(caching::DeviceStats& stats, Device device) {
    std::lock_guard lock(mutex_);
    TorchUsage usage = note_peaks(device);
    Account& account = accounts_[device];
    const TorchUsage& at_reset = account.at_reset;
    for (auto* bytes : {&stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes})
      add(*bytes, usage.bytes, at_reset.bytes, account.segment_bytes, account.peak.bytes);
    // The native allocator rounds more than follow() sees, and a peak that was reported must not fall.
    account.peak.bytes = stats.allocated_bytes[0].peak;
    for (auto* blocks : {&stats.allocation, &stats.active})
      add(*blocks, usage.blocks, at_reset.blocks, account.segments, account.peak.blocks);
    add(stats.reserved_bytes, usage.reach, at_reset.reach, account.segment_bytes, account.peak.reserved);
    // As in snapshots: a segment for each tensor, and one for the unused memory.
    TorchAmount segments = usage.blocks;
    if (usage.reach.now > usage.bytes.now) ++segments.now, ++segments.ever;
    add(stats.segment, segments, at_reset.blocks, account.segments, account.peak.blocks);
    stats.num_device_alloc += usage.growths - at_reset.growths - account.segments.allocated;
    stats.num_device_free += usage.shrinks - at_reset.shrinks - account.segments.freed;
    stats.num_ooms += account.shortages;
#ifdef HAS_attachOomRejectionObserver
    stats.num_oom_rejections += account.rejections;
#endif
  }

  void reset_accumulated(Device device) {
    std::lock_guard lock(mutex_);
    Account& account = accounts_[device];
    account.at_reset = hooks_.usage(device);
    account.segment_bytes.reset_accumulated();
    account.segments.reset_accumulated();
    account.shortages = account.rejections = 0;
  }

  void reset_peaks(Device device) {
    std::lock_guard lock(mutex_);
    accounts_[device].peak = accounts_[device].totals(hooks_.reset_peaks(device), &TorchAmount::now);
  }

 private:
  using Stat = c10::CachingAllocator::Stat;
  using StatType = c10::CachingAllocator::StatType;
  static constexpr size_t kNoCap = SIZE_MAX;

  struct Account {
    std::atomic<bool> cap_is_due = false;
    double fraction = 1;
    size_t cap = kNoCap;
    Stat segment_bytes, segments;
    int64_t native_bytes = 0, native_blocks = 0;  // of tensors, in segments or outside
    int64_t outside = 0;                          // reserved
    Totals peak{};
    TorchUsage at_reset{};
    int64_t shortages = 0, rejections = 0;

    void add_native_tensor(size_t size, int count) {
      constexpr size_t kUnit = c10::CachingAllocator::kMinBlockSize;
      native_bytes += count * static_cast<int64_t>((size + kUnit - 1) / kUnit * kUnit);
      native_blocks += count;
    }
    size_t cap_for_pool() const {
      return cap == kNoCap ? cap : cap - std::min<size_t>(cap, std::max<int64_t>(outside, 0));
    }
    Totals totals(const TorchUsage& usage, uint64_t TorchAmount::* which) const {
      auto of = [&](const TorchAmount& amount) { return static_cast<int64_t>(amount.*which); };
      return {of(usage.bytes) - segment_bytes.current + native_bytes,
              of(usage.blocks) - segments.current + native_blocks, of(usage.reach) + outside};
    }
  };

  // The peak of a sum is not the sum of the peaks. So the pool's peak is taken in, and started anew, before
  // any other term changes.
  TorchUsage note_peaks(Device device) {
    TorchUsage usage = hooks_.reset_peaks(device);
    Totals& peak = accounts_[device].peak;
    Totals seen = accounts_[device].totals(usage, &TorchAmount::peak);
    peak = {std::max(peak.bytes, seen.bytes), std::max(peak.blocks, seen.blocks),
            std::max(peak.reserved, seen.reserved)};
    return usage;
  }

  void follow(const caching::TraceEntry& entry) {
    using Entry = caching::TraceEntry;
    bool is_tensor = entry.action_ == Entry::ALLOC || entry.action_ == Entry::FREE_REQUESTED;
    bool grows = entry.action_ == Entry::SEGMENT_ALLOC || entry.action_ == Entry::SEGMENT_MAP;
    bool shrinks = entry.action_ == Entry::SEGMENT_FREE || entry.action_ == Entry::SEGMENT_UNMAP;
    if (!is_tensor && !grows && !shrinks) return;
    std::lock_guard lock(mutex_);
    Account& account = accounts_[entry.device_];
    note_peaks(entry.device_);
    if (entry.mempool_ == c10::MempoolId_t{0, 0}) {
      // An earlier storage that is resized, as FSDP's are at every step, does ask again.
      is_cache_in_use_ |= entry.action_ == Entry::ALLOC;
      if (is_tensor && entry.size_ > c10::CachingAllocator::kSmallSize) has_dead_cache_ = !is_cache_in_use_;
    }
    if (is_tensor) return account.add_native_tensor(entry.size_, entry.action_ == Entry::ALLOC ? 1 : -1);
    if (hooks_.block_at(reinterpret_cast<void*>(entry.addr_), false).is_segment) return;
    account.outside += (grows ? 1 : -1) * static_cast<int64_t>(entry.size_);
    if (account.cap != kNoCap) account.cap_is_due = true;
  }

  // `twice`: what both allocators have counted. The pool does not tell small blocks from large.
  static void add(c10::CachingAllocator::StatArray& stats, TorchAmount amount, TorchAmount at_reset,
                  const Stat& twice, int64_t peak) {
    auto allocated = static_cast<int64_t>(amount.ever - at_reset.ever);
    auto freed = allocated - static_cast<int64_t>(amount.now - at_reset.now);
    int64_t small_peak = stats[static_cast<size_t>(StatType::SMALL_POOL)].peak;
    for (StatType type : {StatType::AGGREGATE, StatType::LARGE_POOL}) {
      Stat& stat = stats[static_cast<size_t>(type)];
      stat.current += static_cast<int64_t>(amount.now) - twice.current;
      stat.allocated = std::max<int64_t>(stat.allocated + allocated - twice.allocated, 0);
      stat.freed += freed - twice.freed;
      stat.peak = std::max({stat.peak, stat.current, type == StatType::AGGREGATE ? peak : peak - small_peak});
    }
  }

  TorchHooks& hooks_;
  std::mutex mutex_;
  std::array<Account, std::numeric_limits<Device>::max() + 1> accounts_;
  std::atomic<bool> has_dead_cache_ = false;
  bool is_cache_in_use_ = false;
};

}  // namespace vrampool
