#include "intercept/books.hpp"

namespace vrampool::core::watch {

using Source = Allocation::Source;

// The name that its adapter reports, too.
static std::string shown_name(const Asker& asker, Kind kind) {
  bool is_torch = asker.name == (kind == Kind::pinned ? "libtorch_cuda.so" : "libc10_cuda.so");
  return is_torch ? "torch" : asker.name;
}

Books& books = *new Books;

// A forked child has none of its parent's memory, and the lock may be held for good.
std::vector<Outside> outside(Kind kind, int device) {
  return process.is_forked() ? std::vector<Outside>() : books.outside(kind, device);
}

void Books::add(const Allocation& allocation) {
  std::lock_guard lock(lock_);
  auto [entry, is_new] = live_.try_emplace(allocation.start, allocation);
  if (!is_new) move(std::exchange(entry->second, allocation), -1);  // it was freed out of our sight
  move(allocation, 1);
}

std::optional<Allocation> Books::take(Address start) {
  std::lock_guard lock(lock_);
  auto entry = live_.extract(start);
  if (!entry) return std::nullopt;
  move(entry.mapped(), -1);
  return entry.mapped();
}

std::vector<Allocation> Books::take_all_of(CUcontext context) {
  std::vector<Allocation> taken;
  std::lock_guard lock(lock_);
  for (const auto& [start, allocation] : live_)
    if (context && allocation.context == context) taken.push_back(allocation);
  for (const Allocation& allocation : taken) live_.erase(allocation.start), move(allocation, -1);
  return taken;
}

std::optional<Allocation> Books::pooled_at(Address inside) {
  std::lock_guard lock(lock_);
  auto next = live_.upper_bound(inside);
  if (next == live_.begin()) return std::nullopt;
  const Allocation& found = std::prev(next)->second;
  return found.source != Source::driver && inside - found.start < found.size ? std::optional(found)
                                                                             : std::nullopt;
}

void Books::count(const Allocation& allocation, int sign) {
  std::lock_guard lock(lock_);
  move(allocation, sign);
}

void Books::move(const Allocation& allocation, int sign) {
  ptrdiff_t bytes = sign * static_cast<ptrdiff_t>(allocation.size);
  if (allocation.source == Source::driver) {
    int device = allocation.kind == Kind::pinned ? 0 : allocation.device;
    return outside_[{allocation.kind, device, allocation.asker}].move(bytes);
  }
  pooled_[allocation.device].all.move(bytes);
  if (allocation.source == Source::pool_in_stream_order)
    pooled_[allocation.device].in_stream_order.move(bytes);
}

std::vector<Outside> Books::outside(Kind kind, int device) {
  std::vector<Outside> found;
  std::lock_guard lock(lock_);
  for (const auto& [key, gauge] : outside_)
    if (auto [its_kind, its_device, asker] = key;
        its_kind == kind && (kind == Kind::pinned || its_device == device))
      found.push_back({shown_name(*asker, kind), gauge.now, gauge.peak});
  return found;
}

auto Books::pooled(int device) -> Pooled {
  std::lock_guard lock(lock_);
  return pooled_[device];
}

void Books::reset_stream_ordered_peak(int device) {
  std::lock_guard lock(lock_);
  Gauge& gauge = pooled_[device].in_stream_order;
  gauge.peak = gauge.now;
}

}  // namespace vrampool::core::watch
