// The copies and the mappings. A page leaves once its copy has ended, and its store is kept until the copy
// back has. So whichever call fails, its bytes are whole on one side. Calls on pages run beside other
// batches' copies.
#include "base/parallel.hpp"
#include "mover/mover.hpp"
#include "mover/swapping.hpp"

namespace vrampool::core {
namespace {

using Changes = std::vector<Pages::Change>;

Driver& driver_of(const Pool& pool) { return pool.setting().driver; }
DeviceScope enter(const Pool& pool) { return {driver_of(pool), pool.setting().device}; }

// One for each device, made for this move alone. They are idle by the time that this is gone.
class CopyStreams {
 public:
  explicit CopyStreams(bool is_still) : is_still_(is_still) {}
  CopyStreams(const CopyStreams&) = delete;
  ~CopyStreams() {
    // A device that has failed runs no more copies.
    for (auto [pool, stream] : streams_)
      ignoring_failure([&] {
        DeviceScope scope = enter(*pool);
        driver_of(*pool).synchronize(stream);
        if (stream != kLegacyStream) driver_of(*pool).destroy_stream(stream);
      });
  }

  Stream of(Pool& pool) {
    auto [entry, is_new] = streams_.try_emplace(&pool, kLegacyStream);
    if (!is_new) return entry->second;
    DeviceScope scope = enter(pool);
    try {
      return entry->second = driver_of(pool).create_stream();
    } catch (const Error& error) {
      // A card may be too full for one more stream just when it is to be emptied. The legacy one waits for
      // others.
      if (error.status == VRAMPOOL_OUT_OF_MEMORY && is_still_) return kLegacyStream;
      streams_.erase(entry);
      throw;
    }
  }

  void finish() {
    for (auto [pool, stream] : streams_) enter(*pool), driver_of(*pool).synchronize(stream);
  }

 private:
  const bool is_still_;
  std::map<Pool*, Stream> streams_;
};

// Between the pages' own addresses and their stores in host memory, a run at a time.
void queue_copies(Driver& driver, const Changes& changes, Direction direction, Stream stream) {
  for (auto next = changes.begin(); next != changes.end();) {
    Span run = next->page;
    const Store* store = next++->store.get();
    if (!store || store->file) continue;
    auto follows = [&](const Pages::Change& other) {
      return other.page.start == run.end() && other.store && store->backup &&
             other.store->backup == store->backup && other.store->start == store->start + run.size;
    };
    while (next != changes.end() && follows(*next)) run.size += next++->page.size;
    direction == Direction::out ? driver.copy(store->start, run.start, run.size, stream)
                                : driver.copy(run.start, store->start, run.size, stream);
  }
}

}  // namespace

// Pages of one heap that move in one step.
struct Mover::Batch {
  Mover* mover;
  Pool* pool;
  Heap* heap;
  PageList pages{};
  Changes before{}, after{};  // each page with its store, or none

  void vacate(const Changes& changes) {
    // Host pages are slow to map, and need not be where no block has them.
    std::vector<Span> runs;
    for (const PageAt& page : pages) add_to_runs(runs, page.span);
    supply().aliases().forget_where_idle(runs, heap->fences.finished());
    supply().pages().vacate(changes, images());
  }
  void refill(const Changes& changes) { supply().pages().refill(changes, images()); }
  Pages::FindImages images() {
    return [this](auto runs) { return supply().aliases().images_of(runs); };
  }
  PageSupply& supply() { return *heap->arena.pages(); }

  void find_host_pages(size_t most_held = SIZE_MAX) {
    for (auto& [page, store] : after)
      store = mover->residency_.host_pages_of(*pool).take(page.size, most_held);
  }
  // One block of the pinned pool serves them all, and goes back with the last.
  void find_backups(const Backups& backups) {
    std::shared_ptr<void> block = backups.pinned.take_unordered(bytes_of(pages), backups.owner);
    lay_out({reinterpret_cast<Address>(block.get()), std::nullopt, block});
  }
  // Side by side from the first. Returns where they end.
  Address lay_out(Store next) {
    for (size_t index = 0; index < pages.size(); next.start += pages[index++].span.size) {
      next.replaces_host_page = is_on_host(pages[index]);
      after[index].store = std::make_shared<Store>(next);
    }
    return next.start;
  }

  // Once their copy has ended. Until this, the pages are on the card as they were.
  void leave(bool is_asleep) {
    enter(*pool), vacate(after);
    mover->set_asleep(pages, is_asleep);
    mover->moved_[pool].out += bytes_of(pages);
  }
  // map_where_they_lie() makes up for a failure.
  void map_on_host() {
    ignoring_failure([&] { enter(*pool), refill(after); });
  }
  void arrive(CopyStreams& streams) {
    DeviceScope scope = enter(*pool);
    bool has_bytes = std::ranges::any_of(before, [](const auto& change) { return change.store != nullptr; });
    // Not later: nothing but the copy may fail once the pages are in place.
    Stream stream = has_bytes ? streams.of(*pool) : 0;
    if (std::ranges::any_of(pages, is_on_host)) vacate(before);
    refill(after);
    if (has_bytes) queue_copies(driver_of(*pool), before, Direction::in, stream);
  }
};

// Large enough for a copy's full speed, and small enough that the first and last steps take little time.
auto Mover::batches_of(const PageList& pages, size_t largest_pages) -> std::vector<Batch> {
  std::vector<Batch> batches;
  size_t size = 0;
  for (const PageAt& page : pages) {
    size_t most = largest_pages * page.pool->setting().page_rules.largest_page;
    if (batches.empty() || batches.back().heap != page.heap || size + page.span.size > most)
      batches.push_back({this, page.pool, page.heap}), size = 0;
    size += page.span.size;
    batches.back().pages.push_back(page);
    batches.back().before.push_back({page.span, page.record->store});
    batches.back().after.push_back({page.span, nullptr});
  }
  return batches;
}

void Mover::begin_move() {
  has_changed_ = true;
  if (!began_) began_ = std::chrono::steady_clock::now();
}

void Mover::put_to_sleep(const PageList& pages, const Backups* backups, const std::function<void()>& commit) {
  begin_move();
  std::vector<Batch> batches = batches_of(pages);
  size_t bytes = 0, most = backups ? bytes_for_backups(bytes_of(pages), *backups) : SIZE_MAX;
  auto fits_in_memory = [&](const Batch& batch) {
    return bytes + bytes_of(batch.pages) <= most && (bytes += bytes_of(batch.pages));
  };
  size_t in_memory = batches.size() - std::ranges::stable_partition(batches, fits_in_memory).size();
  Swapping swapping;
  if (size_t rest = bytes_of(pages) - bytes) {
    Store next{0, std::nullopt, nullptr, std::make_shared<SwapFile>(backups->swap_folder, rest)};
    for (Batch& batch : std::span(batches).subspan(in_memory))
      next.start = batch.lay_out(next), swapping.add(*batch.pool, batch.after);
  }

  std::vector<std::optional<OwnedEvent>> copied(batches.size());
  CopyStreams streams(is_still_);
  for (Batch& batch : batches) streams.of(*batch.pool), moved_[batch.pool];
  // Pinning takes several times as long as copying, and one thread can touch pages while another locks some.
  size_t threads = backups && backups->pinned.unused() < bytes ? backups->threads : 1;
  in_parallel(in_memory, threads, [&](size_t index) {
    Batch& batch = batches[index];
    Driver& driver = driver_of(*batch.pool);
    DeviceScope scope = enter(*batch.pool);
    backups ? batch.find_backups(*backups) : batch.find_host_pages();
    queue_copies(driver, batch.after, Direction::out, streams.of(*batch.pool));
    copied[index].emplace(driver, driver.record_event(streams.of(*batch.pool)));
  });
  swapping.copy(Direction::out, [&](Pool& pool) { return streams.of(pool); });

  commit();
  for (size_t index = 0; index < batches.size(); ++index) {
    if (copied[index])
      enter(*batches[index].pool), driver_of(*batches[index].pool).wait_on_host(*copied[index]);
    batches[index].leave(true);
    if (!backups) batches[index].map_on_host();
  }
  map_where_they_lie(pages);
}

void Mover::make_blank(const PageList& pages) {
  for (Batch& batch : batches_of(pages)) {
    DeviceScope scope = enter(*batch.pool);
    batch.vacate(batch.after);
    set_asleep(batch.pages, true);
  }
}

// While a copy to the host runs, the driver takes a millisecond over each page that it maps. So one batch
// leaves at a time, and those that it has made room for are mapped before the next one starts.
void Mover::move_in(const Plan& plan, const PageList& evicted) {
  begin_move();
  std::vector<Batch> going = batches_of(evicted, 1), coming = batches_of(plan.to_card, 1);
  for (Batch& batch : batches_of(plan.to_host)) {
    enter(*batch.pool), batch.find_host_pages();
    coming.push_back(std::move(batch));
  }
  PageList all = either(either(plan.to_card, plan.to_host), evicted);
  PageList asleep = only(all, [](const PageAt& page) { return page.record->is_asleep; });
  for (const PageAt& page : all)
    if (page.record->handle || page.record->store) moved_[page.pool];
  // The next step of a training run is likely to overflow too, and what is learnt until then serves it.
  if (!going.empty()) residency_.launches_to_heed_ = 4096;
  size_t begun = 0;
  try {
    CopyStreams inward(is_still_), outward(is_still_);
    auto has_room_for = [&](Batch& batch) { return bytes_of(batch.pages) <= room_on_card(*batch.pool); };
    for (size_t index = 0; index < going.size(); ++index) {
      while (begun < coming.size() && has_room_for(coming[begun])) coming[begun++].arrive(inward);
      Batch& batch = going[index];
      Driver& driver = driver_of(*batch.pool);
      DeviceScope scope = enter(*batch.pool);
      batch.find_host_pages(budget_of(*batch.pool).overflow_limit);
      Stream stream = outward.of(*batch.pool);
      OwnedEvent start(driver, driver.record_time(stream));
      queue_copies(driver, batch.after, Direction::out, stream);
      OwnedEvent copied(driver, driver.record_time(stream));
      if (index > 0) going[index - 1].map_on_host();
      driver.wait_on_host(copied);
      batch.leave(false);
      double pace = driver.seconds_between(start, copied) / static_cast<double>(bytes_of(batch.pages));
      std::optional<double>& best = residency_.bus_seconds_per_byte_;
      if (pace > 0) best = std::min(pace, best.value_or(pace));
    }
    while (begun < coming.size()) coming[begun++].arrive(inward);
    map_where_they_lie(evicted);
    Swapping swapping;
    for (Batch& batch : coming) swapping.add(*batch.pool, batch.before);
    swapping.copy(Direction::in, [&](Pool& pool) { return inward.of(pool); });
    inward.finish();
  } catch (...) {
    for (Batch& batch : std::span(coming).first(begun))
      ignoring_failure([&] { enter(*batch.pool), batch.vacate(batch.before); });
    set_asleep(asleep, true);
    ignoring_failure([&] { map_where_they_lie(all); });
    throw;
  }
  for (const Batch& batch : coming)
    for (const auto& [page, store] : batch.before)
      if (store) moved_[batch.pool].in += page.size;
  recount();
}

void Mover::map_where_they_lie(const PageList& pages) {
  auto can_be_mapped = [](const PageAt& page) {
    return page.record->is_stored() && page.record->store->handle;
  };
  for (Batch& batch : batches_of(only(pages, can_be_mapped))) enter(*batch.pool), batch.refill(batch.before);
}

void Mover::fill_with_zeros(const Blocks& blocks) {
  CopyStreams streams(is_still_);
  for (auto [pool, block] : blocks)
    enter(*pool), driver_of(*pool).fill(block->start, block->size, 0, streams.of(*pool));
  streams.finish();
}

}  // namespace vrampool::core
