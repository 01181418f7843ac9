// The pool's blocks in PyTorch's memory snapshots. The viewer wants every block inside a segment, and the
// pool has none, so each tensor appears as a segment of its own, and the unused memory as one more.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "vrampool/detail/torch_hooks.hpp"

namespace vrampool {

namespace caching = c10::cuda::CUDACachingAllocator;

class TorchHistory {
 public:
  using Entry = caching::TraceEntry;
  using Context = std::shared_ptr<c10::GatheredContext>;
  using When = caching::RecordContext;

  bool is_on() const { return on_.load(std::memory_order_relaxed); }

  void configure(bool on, caching::CreateContextFn gather, size_t most_entries, When when, bool clear,
                 const std::vector<std::string>& skipped) {
    unsigned mask = 0;
    for (const std::string& action : skipped)
      mask |= 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(action);
    std::lock_guard lock(mutex_);
    if (!clock_) clock_.emplace();
    skipped_ = mask;
    gather_ = gather;
    when_ = on ? when : When::NEVER;
    most_entries_ = std::max<size_t>(most_entries, 1);
    if (!on || clear) entries_.clear();
    if (!on) origins_.clear();
    on_ = on;
  }

  void allocated(void* block, size_t size, c10::DeviceIndex device, cudaStream_t stream,
                 const std::string& note) {
    Origin origin{size, device, stream, gather(When::STATE)};
    std::lock_guard lock(mutex_);
    if (!on_) return;
    origins_[block] = origin;
    add({Entry::SEGMENT_ALLOC, Entry::ALLOC}, block, origin, when_ >= When::ALLOC ? origin.context : nullptr,
        note);
  }

  void freed(void* block) {
    Context context = gather(When::ALL);
    std::lock_guard lock(mutex_);
    if (auto found = origins_.extract(block))
      add({Entry::FREE_REQUESTED, Entry::FREE_COMPLETED, Entry::SEGMENT_FREE}, block, found.mapped(),
          context ? context : found.mapped().context, "");
  }

#ifdef HAS_annotateMemory
  void annotated(void* block, const std::string& note) {
    Context context = gather(When::ALLOC);
    std::lock_guard lock(mutex_);
    if (auto found = origins_.find(block); found != origins_.end())
      add({Entry::ANNOTATE}, block, found->second, context, note);
  }
#endif

  // Of torch.compile, on this thread.
  void enter_compiled(const std::string& name) {
    if (is_on()) compiled_.push_back(name);
  }
  void leave_compiled() {
    if (!compiled_.empty()) compiled_.pop_back();
  }

  void ran_out(size_t size, size_t free_bytes, c10::DeviceIndex device, cudaStream_t stream) {
    Context context = gather(When::ALLOC);
    std::lock_guard lock(mutex_);
    add({Entry::OOM}, reinterpret_cast<void*>(free_bytes), {size, device, stream, {}}, context, "");
  }

  Context context_of(const void* block) {
    std::lock_guard lock(mutex_);
    auto found = origins_.find(block);
    return found == origins_.end() ? nullptr : found->second.context;
  }

  void add_segment(caching::SnapshotInfo& snapshot, TorchBlock block) {
    std::lock_guard lock(mutex_);
    auto found = origins_.find(block.start);
    Origin origin = found == origins_.end() ? Origin{block.size, 0, nullptr, {}} : found->second;
    caching::SegmentInfo& segment = snapshot.segments.emplace_back();
    segment.device = static_cast<c10::DeviceIndex>(block.device);
    segment.address = reinterpret_cast<size_t>(block.start);
    segment.total_size = segment.allocated_size = segment.active_size = block.size;
    segment.stream = origin.stream;
    segment.is_large = true;  // as in the statistics
    caching::BlockInfo& info = segment.blocks.emplace_back();
    info.size = block.size;
    info.allocated = info.active = true;
    segment.requested_size = info.requested_size = origin.size;
    segment.context_when_allocated = info.context_when_allocated = origin.context;
  }

  // Unused memory has no one place, since its pages can be stitched. It is shown above every real address.
  static void add_unused(caching::SnapshotInfo& snapshot, c10::DeviceIndex device, size_t size) {
    if (size == 0) return;
    caching::SegmentInfo& segment = snapshot.segments.emplace_back();
    segment.device = device;
    segment.address = (size_t{1} << 49) + (static_cast<size_t>(device) << 42);
    segment.is_large = true;
    segment.total_size = segment.blocks.emplace_back().size = size;
  }

  // Merges by time with the native allocator's entries, which are those of graph pools.
  void add_traces(caching::SnapshotInfo& snapshot) {
    std::lock_guard lock(mutex_);
    if (entries_.empty()) return;
    auto to_nanoseconds = clock_->makeConverter();
    for (Entry entry : entries_) {
      entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
      auto& traces = snapshot.device_traces;
      traces.resize(std::max<size_t>(traces.size(), entry.device_ + 1));
      traces[entry.device_].push_back(std::move(entry));
    }
    for (auto& trace : snapshot.device_traces)
      std::ranges::stable_sort(trace, {}, [](const Entry& entry) { return entry.time_.t_; });
  }

 private:
  struct Origin {
    size_t size;
    c10::DeviceIndex device;
    cudaStream_t stream;
    Context context;
  };

  // Takes the GIL, so it must run outside the mutex.
  Context gather(When level) {
    caching::CreateContextFn function = gather_;
    return function && when_ >= level ? function() : nullptr;
  }

  void add(std::initializer_list<Entry::Action> actions, void* block, const Origin& origin,
           const Context& context, const std::string& note) {
    for (Entry::Action action : actions)
      if (!(skipped_ >> action & 1))
        entries_.emplace_back(action, origin.device, reinterpret_cast<size_t>(block), origin.size,
                              origin.stream, c10::MempoolId_t{0, 0}, c10::getApproximateTime(), context,
                              compiled_.empty() ? "N/A" : compiled_.back(), note);
    while (entries_.size() > most_entries_) entries_.pop_front();
  }

  static inline thread_local std::vector<std::string> compiled_;
  std::atomic<bool> on_ = false;
  std::atomic<caching::CreateContextFn> gather_ = nullptr;
  std::atomic<When> when_ = When::NEVER;
  std::mutex mutex_;
  unsigned skipped_ = 0;
  size_t most_entries_ = 1;
  std::optional<c10::ApproximateClockToUnixTimeConverter> clock_;
  std::deque<Entry> entries_;
  std::unordered_map<const void*, Origin> origins_;
};

}  // namespace vrampool
