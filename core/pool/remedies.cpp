// What the pool does when nothing at hand fits, cheapest remedy first.
#include "pool/messages.hpp"
#include "pool/pool.hpp"

namespace vrampool::core {

Range* Pool::find_room(Lock& lock, const Request& request, Lane& lane) {
  size_t size = range_size(request);
  if (!budget_.could_ever_serve(request, size)) report_shortage(request.size, request.owner);
  Lane& source = arena_.source_for(lane);
  if (Range* block = try_remedies(lock, request, source)) return block;
  // What came back may be in pieces, or another thread may take it. The last round asks every provider.
  for (size_t wanted : {size, SIZE_MAX}) {
    size_t freed = (Unlocked(lock), setting_.reclaim(setting_.device, wanted));
    reclaimer_.await_dying_graphs(lock);
    if (Range* block = try_remedies(lock, request, source)) return block;
    if (freed < wanted) break;
  }
  report_shortage(request.size, request.owner);
}

Range* Pool::try_remedies(Lock& lock, const Request& request, Lane& source) {
  size_t size = range_size(request);
  if (!budget_.owner_may_take(request)) return nullptr;
  DeviceScope scope = arena_.enter();
  const std::function<size_t()> growing = [&] { return budget_.room(); }, not_growing;
  // The lock is let go during waits, so the owner's limit is checked again each time.
  auto attempt = [&](const std::function<size_t()>& room) -> Range* {
    if (!budget_.owner_may_take(request)) return nullptr;
    Recount recount{*this};
    return arena_.take_from_supply(size, source, budget_.ledger.in_use, room);
  };
  reclaimer_.note_need();
  reclaimer_.settle(source);
  if (should_wait_rather_than_grow(size)) {
    if (Range* block = attempt(not_growing)) return block;
    reclaimer_.wait_on_host(&lock, request.wrap_wait);
  }
  if (Range* block = attempt(growing)) return block;

  if (source.stream && !source.held && reclaimer_.wait_on_stream(request.stream.handle, source))
    if (Range* block = attempt(growing)) return block;

  // Other threads may take and free the memory during a wait, so the last one keeps them out.
  constexpr int kWaits = 4;
  for (int waits = 1; waits <= kWaits; ++waits) {
    if (!reclaimer_.wait_on_host(waits < kWaits ? &lock : nullptr, request.wrap_wait)) break;
    if (Range* block = attempt(growing)) return block;
  }
  return budget_.owner_may_take(request) ? arena_.take_from_other_class(size, source) : nullptr;
}

bool Pool::should_wait_rather_than_grow(size_t size) {
  // Pending host memory that is always tolerated before the host waits for it.
  constexpr size_t kHostBacklog = 256 * kMiB;
  size_t waiting = arena_.lanes().streamless.bytes;
  if (setting_.is_device_memory()) return waiting >= std::min(size, kPageSize);
  return waiting > std::max(budget_.ledger.in_use, kHostBacklog);
}

// With no owner, the request came from reserve().
void Pool::report_shortage(size_t size, std::optional<Owner> owner) {
  Shortage shortage{size, owner, pending(), arena_.growth_step(), std::nullopt};
  if (setting_.kind != Kind::pinned) {
    DeviceScope scope = arena_.enter();
    shortage.card = setting_.driver.memory();
  }
  throw Error(VRAMPOOL_OUT_OF_MEMORY, describe(shortage, setting_, budget_));
}

}  // namespace vrampool::core
