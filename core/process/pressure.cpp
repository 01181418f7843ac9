#include "process/pressure.hpp"

#include <bitset>

#include "process/process.hpp"

namespace vrampool::core {

Provider& Pressure::add(Provider provider) {
  auto* kept = new Provider(std::move(provider));
  for (auto& slot : providers_)
    if (Provider* found = nullptr; slot.compare_exchange_strong(found, kept)) return *kept;
  refuse("too many libraries offer memory back");
}

void Pressure::remove(Provider& provider) {
  for (auto& slot : providers_)
    if (slot == &provider) slot = nullptr;
}

size_t Pressure::reclaim(const Demand& demand) {
  if (demand.dearest == Cost::cache && Doorway::is_closed())
    return 0;  // it would wait for the context, with the GIL
  // What a provider runs may allocate, and run out, in its turn.
  thread_local bool is_short = false;
  if (demand.is_shortage && is_short) return 0;
  bool was_short = std::exchange(is_short, is_short || demand.is_shortage);
  bool may_fail = demand.is_shortage && !spares_garbage;  // a driver's call returns no text
  Finally restore{[=] { is_short = was_short, has_asked_ = may_fail; }};

  if (is_last_resort(demand.dearest)) return ask_last_resort(demand) ? demand.bytes : 0;
  bool is_measured = demand.bytes != Demand::kEverything;
  size_t before = is_measured ? spare_on(demand.device) : 0, gained = 0;
  std::bitset<kMostProviders> has_failed;
  // Caches come twice, since what the collector frees may land in them.
  for (Cost cost : {Cost::cache, Cost::garbage, Cost::cache, Cost::workspace}) {
    if (cost > demand.dearest) break;
    for (size_t index = 0; index < kMostProviders; ++index) {
      Provider* provider = providers_[index];
      if (!provider || provider->cost != cost || has_failed[index]) continue;
      if ((demand.is_for_backup && !provider->holds_blocks) || !is_safe(cost)) continue;
      has_failed[index] = !provider->give(demand);
      if (is_measured) gained = std::max(spare_on(demand.device), before) - before;
      if (gained >= demand.bytes) return gained;
    }
  }
  return gained;
}

std::string Pressure::name_leftovers(Kind kind, int device, size_t least) noexcept try {
  auto* finder = process.pressure.leftover_finder.load();
  return std::exchange(has_asked_, false) && finder ? finder(kind, device, least) : "";
} catch (const std::exception&) {
  return "";
}

// Not measured, since what other processes do to the card meanwhile would decide whether it is asked again.
bool Pressure::ask_last_resort(const Demand& demand) {
  return std::ranges::any_of(providers_, [&](Provider* provider) {
    return provider && provider->cost == demand.dearest && is_safe(provider->cost) && provider->give(demand);
  });
}

// Libraries free and query in ways that a capture forbids, and a graph may still use their workspaces.
bool Pressure::is_safe(Cost cost) const {
  if (cost == Cost::workspace) return !process_.has_seen_a_capture();
  return cost == Cost::garbage ? !spares_garbage : !process_.capture_is_open();
}

size_t Pressure::spare_on(int device) const {
  size_t bytes = 0;
  process_.for_each_pool([&](Pool& pool) {
    if (pool.setting().kind == Kind::pinned || pool.setting().device == device) bytes += pool.unused();
  });
  // The pinned pool's device need not be one that the program uses.
  if (!process_.driver().has_context(device)) return bytes;
  return bytes + process_.device_memory(device).free;
}

}  // namespace vrampool::core
