#include "sleep/moves.hpp"

#include <map>
#include <ranges>
#include <thread>

namespace vrampool::core {
namespace {

using State = Region::State;

DeviceScope enter(const Pool& pool) { return {pool.setting().driver, pool.setting().device}; }

// One for each device, made for this move alone. They are idle by the time that this is gone.
class CopyStreams {
 public:
  CopyStreams() = default;
  CopyStreams(const CopyStreams&) = delete;
  ~CopyStreams() {
    for (auto [pool, stream] : streams_) try {
        DeviceScope scope = enter(*pool);
        pool->setting().driver.synchronize(stream);
        if (stream != kLegacyStream) pool->setting().driver.destroy_stream(stream);
      } catch (const std::exception&) {
        // The device has failed, and runs no more copies.
      }
  }

  // Needs a DeviceScope.
  Stream of(Pool& pool) {
    auto [entry, is_new] = streams_.try_emplace(&pool, kLegacyStream);
    Driver& driver = pool.setting().driver;
    // A card may be too full for one more stream just when it is to be emptied.
    if (is_new && !fits([&] { entry->second = driver.create_stream(); }) &&
        meets_capture(kLegacyStream, driver)) {
      streams_.erase(entry);
      throw Error(VRAMPOOL_OUT_OF_MEMORY, "out of memory: the card has no room for a stream");
    }
    return entry->second;
  }

  void finish() {
    for (auto [pool, stream] : streams_) enter(*pool), pool->setting().driver.synchronize(stream);
  }

 private:
  std::map<Pool*, Stream> streams_;
};

// Visits (address on the card, address in the backup, size), for each run of pages.
template <class Visit>
void for_each_run(const Batch& batch, Visit visit) {
  for (size_t first = 0, next = 0; first < batch.pages.size(); first = next) {
    Span run{batch.pages[first].start, 0};
    while (next < batch.pages.size() && batch.pages[next].start == run.end())
      run.size += batch.pages[next++].size;
    visit(run.start, reinterpret_cast<Address>(batch.backup.get()) + batch.offsets[first], run.size);
  }
}

struct Saving {
  const Move& move;
  Batch& batch;
  Stream stream;
  std::optional<OwnedEvent> saved{};
};

void begin_saving(Saving& saving, const BackupStore& store) {
  if (saving.move.discards) return;
  Driver& driver = saving.move.pool->setting().driver;
  DeviceScope scope = enter(*saving.move.pool);
  saving.batch.backup = store.pinned.take_backup(saving.batch.size, store.owner);
  for_each_run(saving.batch, [&](Address card, Address backup, size_t size) {
    driver.copy(backup, card, size, saving.stream);
  });
  saving.saved.emplace(driver, driver.record_event(saving.stream));
}

// Pinning takes several times as long as copying, and one thread can touch pages while another locks some.
void begin_saving(std::span<Saving> savings, const BackupStore& store, size_t threads) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;
  auto work = [&] {
    try {
      for (size_t index; !has_failed && (index = next++) < savings.size();)
        begin_saving(savings[index], store);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < std::min(threads, savings.size())) helpers.emplace_back(work);
  } catch (const std::exception&) {
    // Fewer threads do the same work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

// No page leaves before every backup is had and every copy queued, so until then a failure changes nothing.
void save_and_vacate(std::span<const Move> moves, const BackupStore& store,
                     const std::function<void()>& commit) {
  size_t bytes = 0;
  for (const Move& move : moves)
    for (const Batch& batch : move.region->batches) bytes += move.discards ? 0 : batch.size;
  store.pinned.require_room_for_backup(bytes);

  CopyStreams streams;
  std::vector<Saving> savings;
  for (const Move& move : moves)
    for (Batch& batch : move.region->batches)
      savings.push_back({move, batch, (enter(*move.pool), streams.of(*move.pool))});
  bool is_at_hand = store.pinned.unused() >= bytes;
  begin_saving(savings, store, is_at_hand ? 1 : store.threads);

  for (size_t done = 0; done < savings.size(); ++done) {
    const Saving& saving = savings[done];
    try {
      if (saving.saved)
        enter(*saving.move.pool), saving.move.pool->setting().driver.wait_on_host(*saving.saved);
    } catch (...) {
      // The device has failed. What may not have been saved stays where it is, and is never written back.
      for (Saving& unsaved : std::span(savings).subspan(done)) unsaved.batch.pages.clear();
      throw;
    }
    commit();
    saving.move.pool->vacate(*saving.move.region, saving.batch);
  }
}

void restore(const Move& move, CopyStreams& streams, bool may_overflow) {
  if (move.region->batches.empty() && !move.region->is_discarded) return;
  Driver& driver = move.pool->setting().driver;
  DeviceScope scope = enter(*move.pool);
  Stream stream = streams.of(*move.pool);
  for (const Batch& batch : move.region->batches) {
    move.pool->refill(*move.region, batch, may_overflow);
    if (batch.backup)
      for_each_run(
          batch, [&](Address card, Address backup, size_t size) { driver.copy(card, backup, size, stream); });
  }
  if (move.region->is_discarded)
    for (Span block : move.pool->sleeping_blocks(*move.region))
      driver.fill(block.start, block.size, 0, stream);
}

}  // namespace

bool put_to_sleep(std::span<const Move> moves, const BackupStore& store, Pool::Deadline deadline) {
  for (const Move& move : moves)
    if (!move.pool->await_work(*move.region, deadline)) return false;

  size_t begun = 0;
  bool is_committed = false;
  auto commit = [&] {
    if (std::exchange(is_committed, true)) return;
    for (const Move& move : moves) move.pool->commit_to_sleep(*move.region);
  };
  auto end = [&] {
    for (const Move& move : moves.first(begun)) {
      move.region->is_discarded = is_committed && move.discards;
      move.pool->end_move(*move.region, is_committed ? State::asleep : State::awake);
    }
  };
  try {
    while (begun < moves.size() && moves[begun].pool->begin_sleep(*moves[begun].region)) ++begun;
    if (begun == moves.size()) {
      save_and_vacate(moves, store, commit);
      commit();
    }
  } catch (...) {
    end();
    throw;
  }
  end();
  return is_committed;
}

void wake_up(std::span<const Move> moves, bool may_overflow) {
  for (auto [pool, bytes] : room_to_wake(moves)) pool->require_room(bytes, may_overflow);
  for (const Move& move : moves) move.pool->begin_wake(*move.region);
  try {
    CopyStreams streams;
    for (const Move& move : moves) restore(move, streams, may_overflow);
    streams.finish();
  } catch (...) {
    for (const Move& move : moves) {
      for (const Batch& batch : move.region->batches) move.pool->vacate(*move.region, batch);
      move.pool->end_move(*move.region, State::asleep);
    }
    throw;
  }
  // Named regions come after a pool's own, which then knows how far it is from its floor.
  for (const Move& move : moves | std::views::reverse) move.pool->end_move(*move.region, State::awake);
}

std::vector<std::pair<Pool*, size_t>> room_to_wake(std::span<const Move> moves) {
  std::map<Pool*, size_t> bytes;
  for (const Move& move : moves) bytes[move.pool] += move.pool->vacated_bytes(*move.region);
  return {bytes.begin(), bytes.end()};
}

}  // namespace vrampool::core
