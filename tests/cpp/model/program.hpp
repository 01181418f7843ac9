// A random but correct program on a pool of its own, and the model that the pool must agree with.
#pragma once

#include <cmath>
#include <random>

#include "driver/simulated/simulated_driver.hpp"
#include "faults.hpp"
#include "pages.hpp"
#include "pool/pool.hpp"

namespace model {

using namespace vrampool::core;
using Life = StreamRef::Life;
using Extents = std::vector<SimulatedMemory::Extent>;

inline bool overlap(const Extents& one, const Extents& other) {
  for (const auto& extent : one)
    if (std::ranges::any_of(other, [&](const auto& that) { return extent.overlaps(that); })) return true;
  return false;
}

struct Variant {
  const char* name;
  Kind kind;
  bool maps_pages;
};

class Program {
 public:
  Program(Variant variant, unsigned seed, Fault fault = {})
      : random_(seed),
        is_steady_(seed % 4 == 2),
        vouches_(seed % 4 == 3 && variant.kind == Kind::device),
        fault_(fault),
        pool_({device_, captures_, owners_, variant.kind, 0, variant.maps_pages, kCapacity,
               seed % 2 ? 96 * kMiB : kCapacity, [](int, size_t, Cost) { return size_t{0}; },
               [](bool) { return std::string(); }, false, seed % 8 == 7 ? PageRules{} : kSmallRules, nullptr,
               nullptr, seed % 3 != 0}) {
    streams_ = {{kLegacyStream, Life::lasting}};
    for (Life life : {Life::lasting, Life::lasting, Life::passing, Life::passing, Life::passing})
      streams_.push_back({device_.create_stream(), life});
    device_.pause_failures(true);
    fault_.arm(device_);
  }

  bool met_fault() { return fault_.has_struck(device_); }

  // Short programs seldom need a page remade. So some begin by filling the pool with one size, and then
  // asking for a smaller one.
  void remake_every_way() {
    for (auto [before, after] : {std::pair(48, 1), {48, 6}, {16, 1}, {16, 6}}) {
      for (size_t bytes = 0; bytes < pool_.limit(); bytes += before * kMiB) allocate_on(0, before * kMiB);
      free_all();
      allocate_on(0, after * kMiB);
      check();
      free_all();
      attempt([&] { pool_.trim(Pool::Trim::all); });
    }
  }

  void step() {
    using Step = void (Program::*)();
    static constexpr std::pair<Step, unsigned> kSteps[] = {
        {&Program::allocate, 32}, {&Program::maybe_free, 28},    {&Program::share, 6},
        {&Program::hold, 12},     {&Program::replace_stream, 3}, {&Program::finish_work, 2},
        {&Program::capture, 5},   {&Program::replay, 4},         {&Program::drop_graph, 3},
        {&Program::resize, 5}};
    unsigned draw = below(100);
    for (auto [action, share] : kSteps) {
      if (draw < share) {
        (this->*action)();
        break;
      }
      draw -= share;
    }
    check();
  }

  // Once every fault is over, the pool must work, and must be able to give everything back.
  void finish() {
    fault_.disarm(device_);
    if (open_) capture();
    while (!graphs_.empty()) drop_graph();
    for (const Block& block : live_) check_marks(block);
    while (!live_.empty()) free_one();
    pool_.trim(Pool::Trim::all);
    pool_.set_limit(kCapacity);
    Address whole = pool_.allocate({kCapacity, {}, 0});
    device_.touch(whole, kCapacity, kLegacyStream);
    pool_.free(whole);
    pool_.trim(Pool::Trim::all);
    check();
    SimulatedDriver::Report report = device_.report();
    require(report.mapped_bytes == 0 && device_.memory().free == kCapacity, "memory leaked");
    pages_.check_all_are_gone();
    require(report.address_bytes == (pool_.setting().maps_pages ? 4 * kCapacity : 0), "addresses leaked");
  }

 private:
  static constexpr size_t kCapacity = 256 * kMiB;

  struct Block {
    Address start;
    size_t size;
    Extents extents;
    std::vector<PageRef> pages{};
    uint8_t value = 0;  // of its first and last byte; 0 if a graph has the block
    Event last_use = 0;
    size_t stream = 0;  // the index of its own
    Stream own = 0;     // 0 if it has none, or that is destroyed
    bool is_new_in_capture = false;
  };
  struct Graph {
    uint64_t handle = 0;
    size_t stream = 0;
    std::vector<Event> inputs_ready{};  // and its last launch
    Extents temporaries{}, inputs{};
  };

  unsigned below(size_t bound) { return static_cast<unsigned>(random_() % bound); }
  bool is_capturing(size_t stream) const { return open_ && open_->stream == stream; }
  size_t stream_outside_capture() {
    size_t stream = below(streams_.size());
    return is_capturing(stream) ? 0 : stream;
  }

  // False if the pool refused.
  template <class Call>
  bool attempt(Call call) {
    try {
      Fault::Exposure exposure(fault_, device_);
      call();
      return true;
    } catch (const Error& error) {
      require(error.status != VRAMPOOL_DRIVER_ERROR || std::string(error.what()).ends_with("fail this call"),
              error.what());
    } catch (const std::bad_alloc&) {
    }
    return false;
  }

  void use(Block& block, Stream stream) {
    if (block.last_use) device_.wait_on_stream(stream, block.last_use);
    device_.touch(block.start, block.size, stream);
    block.last_use = device_.record_event(stream);
  }

  void allocate() {
    if (is_steady_ && live_.size() > 6) free_one();
    allocate_on(open_ && below(2) ? open_->stream : below(streams_.size()));
  }

  bool allocate_on(size_t stream) {
    // Half are near a few pages, where stitching happens, and repeat.
    auto size = below(2) ? (1 + below(12)) * 2 * kMiB : static_cast<size_t>(std::exp2(below(2400) / 100.0));
    return allocate_on(stream, is_steady_ ? (2 + below(18)) * kPageSize : size);
  }

  bool allocate_on(size_t stream, size_t size) {
    bool in_capture = is_capturing(stream);
    StreamRef named = in_capture || below(6) ? streams_[stream] : StreamRef{};
    if (named.life == Life::lasting && below(4) == 0) named.life = Life::passing;
    Address start = 0;
    // As PyTorch takes pinned memory. Its first use is recorded below.
    bool knows_its_uses = pool_.setting().kind != Kind::device && below(3) == 0;
    size_t told = pages_.told().size();
    Request request{size, named, 0, nullptr, false, knows_its_uses};
    if (!attempt([&] { start = vouches_ ? pool_.allocate_vouched(request) : pool_.allocate(request); })) {
      bool had_room = pinned_bytes() + round_up(size, kPageSize) <= pool_.limit();
      require(!had_room || met_fault() || open_ || !graphs_.empty() || !pool_.setting().maps_pages,
              "a false out-of-memory");
      return false;
    }
    Block block{start, size, device_.extents(start, size)};
    if (pool_.setting().maps_pages) {
      if (!met_fault()) pages_.note_remakes(told, size);
      block.pages = pages_.under({start, size}, pool_, block.extents);
    }
    check_is_alone(block, in_capture);
    block.stream = stream;
    block.own = named.handle;
    Stream handle = streams_[stream].handle;
    if (in_capture) {
      block.is_new_in_capture = true;
      open_->temporaries.insert(open_->temporaries.end(), block.extents.begin(), block.extents.end());
      device_.touch(start, size, handle);
    } else {
      if (pool_.setting().kind != Kind::device) device_.touch(start, size, host_);
      if (knows_its_uses) pool_.record_stream(start, streams_[stream], Match::start);
      block.value = static_cast<uint8_t>(1 + below(255));
      for (size_t offset : {size_t{0}, size - 1}) device_.fill(start + offset, 1, block.value, handle);
      use(block, handle);
    }
    live_.push_back(block);
    return true;
  }

  void share() {
    if (live_.empty()) return;
    Block& block = live_[below(live_.size())];
    StreamRef stream = streams_[stream_outside_capture()];
    if (block.value && attempt([&] { pool_.record_stream(block.start, stream, Match::start); }))
      use(block, stream.handle);
  }

  void maybe_free() {
    if (!is_steady_ || in_use() > kCapacity * 3 / 4) free_one();
  }

  // A fault may keep a block from being freed.
  void free_all() {
    for (size_t count = live_.size(); count > 0; --count) free_one();
  }

  void free_one() {
    if (live_.empty()) return;
    auto block = live_.begin() + below(live_.size());
    if (block->value && device_.has_finished(block->last_use)) check_marks(*block);
    StreamRef named = below(3) ? kOwnStream : StreamRef{};
    size_t stream = block->own && below(2) ? block->stream : below(streams_.size());
    bool becomes_input = block->value && is_capturing(stream);
    if (becomes_input || (block->is_new_in_capture && is_capturing(stream))) {
      named = streams_[stream];
    } else if (block->value && below(2)) {
      named = streams_[stream];
      use(*block, named.handle);
    }
    bool was_found = true;
    if (vouches_ && named.life == Life::own && block->own && below(4)) named = streams_[block->stream];
    auto free = [&] {
      if (vouches_) pool_.vouch_for_free(block->start, named);
      was_found = pool_.free(block->start, named);
    };
    if (!attempt(free)) {
      require(met_fault(), "a free failed");
      if (named.is_named() && !device_.is_capturing(named.handle)) device_.synchronize(named.handle);
      return;
    }
    require(was_found && !pool_.free(block->start), "a block was not freed exactly once");
    if (becomes_input) {
      device_.touch(block->start, block->size, named.handle);
      open_->inputs_ready.push_back(block->last_use);
      open_->inputs.insert(open_->inputs.end(), block->extents.begin(), block->extents.end());
    }
    live_.erase(block);
  }

  void hold() { device_.hold(streams_[below(streams_.size())].handle, below(3)); }
  void finish_work() { device_.finish_all(); }

  // The new stream gets the old one's handle, and the old one's work stays queued.
  void replace_stream() {
    size_t stream = stream_outside_capture();
    if (streams_[stream].life == Life::lasting) return;
    if (pool_.setting().is_watched) pool_.forget_handle(streams_[stream].handle);
    device_.destroy_stream(streams_[stream].handle);
    streams_[stream].handle = device_.create_stream();
    for (Block& block : live_)
      if (block.stream == stream) block.own = 0;
  }

  // Seen by the watch, or known to the pool only from its first allocation.
  void capture() {
    if (is_steady_) return;
    if (open_) {
      Stream stream = streams_[open_->stream].handle;
      // It throws if the pool invalidated it.
      captures_.end_watched(stream, false, [&] { open_->handle = device_.end_capture(stream); });
      graphs_.push_back(*std::exchange(open_, std::nullopt));
      for (Block& block : live_) block.is_new_in_capture = false;
      return;
    }
    size_t stream = 1 + below(streams_.size() - 1);
    auto begin = [&] { return device_.begin_capture(streams_[stream].handle), true; };
    bool is_watched = below(2) && attempt([&] { pool_.fence_ahead(); });
    DeviceScope scope(device_, 0);
    is_watched ? captures_.begin_watched(streams_[stream].handle, 0, 0, begin) : void(begin());
    open_ = {.stream = stream};
    if (!is_watched && !allocate_on(stream)) capture();
  }

  void replay() {
    if (graphs_.empty()) return;
    Graph& graph = graphs_[below(graphs_.size())];
    Stream stream = streams_[stream_outside_capture()].handle;
    for (Event event : graph.inputs_ready) device_.wait_on_stream(stream, event);
    device_.launch_graph(graph.handle, stream);
    graph.inputs_ready = {device_.record_event(stream)};
  }

  void drop_graph() {
    if (graphs_.empty()) return;
    auto graph = graphs_.begin() + below(graphs_.size());
    device_.destroy_graph(graph->handle);
    graphs_.erase(graph);
  }

  void resize() {
    if (is_steady_) return;
    size_t bytes = (16 + below(240)) * kMiB;
    unsigned choice = below(6);
    size_t limit = pool_.limit();
    if (choice < 3) attempt([&] { pool_.trim(static_cast<Pool::Trim>(choice)); });
    if (choice == 3) attempt([&] { pool_.reserve(bytes / 4); });
    if (choice == 4 && attempt([&] { pool_.set_limit(bytes); })) limit = bytes;
    if (Statistics now{}; choice == 5 && attempt([&] { now = pool_.statistics(); }))
      require(now.pending <= now.reserved - now.in_use, "more is pending than is unused");
    require(pool_.limit() == limit, "the limit is not what was set");
  }

  size_t in_use() const {
    size_t bytes = 0;
    for (const Block& block : live_) bytes += round_up(block.size, kAlignment);
    return bytes;
  }

  size_t pinned_bytes() const {
    std::set<uint64_t> seen;
    size_t bytes = 0;
    for (const Block& block : live_)
      for (const PageRef& page : block.pages) bytes += seen.insert(page.serial).second ? page.size : 0;
    return bytes;
  }

  void check_marks(const Block& block) {
    if (!block.value) return;
    device_.wait_on_host(block.last_use);
    const auto* bytes = reinterpret_cast<const uint8_t*>(block.start);
    require(bytes[0] == block.value && bytes[block.size - 1] == block.value, "a block's bytes changed");
  }

  void check_is_alone(const Block& block, bool in_capture) {
    for (size_t at = 0; at < block.extents.size(); ++at)
      require(!overlap({block.extents[at]}, {block.extents.begin(), block.extents.begin() + at}),
              "a block has the same bytes twice");
    for (const Block& other : live_)
      require(!overlap(block.extents, other.extents), "two blocks share bytes");
    auto spares = [&](const Graph& graph, bool is_inside) {
      return !overlap(block.extents, graph.inputs) &&
             (is_inside || !overlap(block.extents, graph.temporaries));
    };
    for (const Graph& graph : graphs_) require(spares(graph, false), "a graph's bytes were handed out");
    require(!open_ || spares(*open_, in_capture), "a capture's bytes were handed out");
  }

  // The ledger is read directly, since asking for statistics would fence.
  void check() {
    SimulatedDriver::Report report = device_.report();
    if (!report.violations.empty()) require(false, report.violations.front());
    for (const Block& block : live_) {
      require(device_.extents(block.start, block.size) == block.extents, "a live block moved");
      pages_.check_are_kept(block.pages);
    }
    auto [reserved, used] =
        pool_.with_ledger([](Ledger& ledger) { return std::pair(ledger.reserved, ledger.in_use); });
    size_t taken = pool_.setting().maps_pages ? kCapacity - device_.memory().free : report.mapped_bytes;
    // What the driver refused to take back is off the books already.
    require(taken == reserved || (taken > reserved && met_fault()), "the books differ from the driver's");
    require(used == in_use() && used <= reserved && reserved <= pool_.limit(), "the books are wrong");
  }

  std::mt19937 random_;
  // A few large blocks, no trims and no graphs: so aliases pile up until they are evicted.
  const bool is_steady_;
  // As a caller of cuMemAllocAsync does.
  const bool vouches_;
  Fault fault_;
  SimulatedDriver device_{1, kCapacity};
  DeviceScope scope_{device_, 0};
  Captures captures_{device_};
  Owners owners_;
  NamedPages pages_;
  Pool pool_;
  Stream host_ = device_.create_stream();  // never held, so it stands for the host's own writes
  std::vector<StreamRef> streams_;
  std::vector<Block> live_;
  std::vector<Graph> graphs_;
  std::optional<Graph> open_;
};

}  // namespace model
