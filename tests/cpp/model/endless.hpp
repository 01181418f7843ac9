// A random program beside a stream that never finishes. Nothing may wait for that stream, and the pool may
// hold no more than a cache for each stream would.
#pragma once

#include "program.hpp"

namespace model {

class BesideEndlessStream {
 public:
  BesideEndlessStream(Variant variant, unsigned seed)
      : random_(seed),
        knows_its_uses_(variant.kind != Kind::device && seed % 2),
        pool_({device_, captures_, owners_, variant.kind, 0, variant.maps_pages, kCapacity, kCapacity,
               [](int, size_t, Cost) { return size_t{0}; }, [](bool) { return std::string(); }, false,
               seed % 2 ? PageRules{} : kSmallRules, nullptr, nullptr, seed % 4 < 2}) {
    streams_ = {{kLegacyStream, Life::lasting}};
    for (Life life : {Life::lasting, Life::passing, Life::passing})
      streams_.push_back({device_.create_stream(), life});
    // A caller that names no stream may free before the endless work begins, and nobody waits for it later.
    pool_.free(pool_.allocate({32 * kMiB, {}, 0}));
    Stream endless = device_.create_stream();
    device_.hold(endless, true);
    device_.touch(pool_.allocate({1, {endless, Life::passing}, 0}), 1, endless);
    never_ = device_.record_event(endless);
  }

  void step() {
    unsigned draw = below(100);
    if (draw < 40 && live_.size() < kMostLive)
      allocate();
    else if (draw < 55)
      share();
    else if (draw < 90)
      free_one();
    else
      device_.hold(streams_[below(streams_.size())].handle, below(2));
    if (++steps_ % kStepsToCatchUp == 0) catch_up();
    check();
  }

  void finish() { catch_up(); }

 private:
  static constexpr size_t kCapacity = 16384 * kMiB, kMostLive = 8, kLargest = 24 * kMiB;
  static constexpr size_t kStepsToCatchUp = 25;

  struct Block {
    Address start;
    size_t size, stream;
    Event last_use = 0;
  };

  unsigned below(size_t bound) { return static_cast<unsigned>(random_() % bound); }

  void use(Block& block, StreamRef stream) {
    if (block.last_use) device_.wait_on_stream(stream.handle, block.last_use);
    device_.touch(block.start, block.size, stream.handle);
    block.last_use = device_.record_event(stream.handle);
  }

  void allocate() {
    Block block{0, below(3) ? 1 + below(kLargest) : 1 + below(kLargestSmall), below(streams_.size())};
    StreamRef stream = streams_[block.stream];
    block.start = pool_.allocate({block.size, stream, 0, nullptr, false, knows_its_uses_});
    if (pool_.setting().kind != Kind::device) device_.touch(block.start, block.size, host_);
    if (knows_its_uses_) pool_.record_stream(block.start, stream, Match::start);
    use(block, stream);
    live_.push_back(block);
    Cache& cache = caches_[knows_its_uses_ ? 0 : block.stream];
    cache.peak = std::max(cache.peak, cache.bytes += block.size);
  }

  void share() {
    if (live_.empty()) return;
    Block& block = live_[below(live_.size())];
    StreamRef stream = streams_[below(streams_.size())];
    pool_.record_stream(block.start, stream, Match::start);
    use(block, stream);
  }

  void free_one() {
    if (live_.empty()) return;
    auto block = live_.begin() + below(live_.size());
    StreamRef stream = kOwnStream;
    if (below(3) == 0) use(*block, stream = streams_[below(streams_.size())]);
    require(pool_.free(block->start, stream), "a live block was not found");
    caches_[knows_its_uses_ ? 0 : block->stream].freed += block->size;
    live_.erase(block);
  }

  // Every other stream finishes, and is named once more. Then all that was freed must be fit for reuse.
  void catch_up() {
    for (StreamRef stream : streams_) device_.hold(stream.handle, false);
    for (StreamRef stream : streams_) {
      require(device_.has_finished(device_.record_event(stream.handle)),
              "a stream waited for the endless one");
      pool_.free(pool_.allocate({1, stream, 0}), stream);
    }
    for (Cache& cache : caches_) cache.bytes -= std::exchange(cache.freed, 0);
  }

  void check() {
    SimulatedDriver::Report report = device_.report();
    if (!report.violations.empty()) require(false, report.violations.front());
    require(!device_.has_finished(never_), "the host waited for the endless stream");
    // Such caches leave as much again in pieces. The 32 MiB are those from before the endless work.
    size_t most = 32 * kMiB;
    for (const Cache& cache : caches_) most += 2 * cache.peak + kLargest;
    size_t reserved = pool_.with_ledger([](Ledger& ledger) { return ledger.reserved; });
    require(reserved <= most, "the pool grew without bound");
  }

  // What one stream's cache would need: its live blocks, and those freed since the streams last caught up.
  struct Cache {
    size_t bytes = 0, freed = 0, peak = 0;
  };

  std::mt19937 random_;
  const bool knows_its_uses_;
  SimulatedDriver device_{1, kCapacity};
  DeviceScope scope_{device_, 0};
  Captures captures_{device_};
  Owners owners_;
  Pool pool_;
  Stream host_ = device_.create_stream();
  Event never_ = 0;
  std::vector<StreamRef> streams_;
  std::vector<Block> live_;
  std::array<Cache, 4> caches_;
  size_t steps_ = 0;
};

}  // namespace model
