// A random program whose memory moves: regions and the process sleep, blocks spill, and the pool overflows.
// Its kernels have stale arguments and hidden pointers, it captures graphs, and one stream may never finish.
// Whatever fails meanwhile, each block keeps its address and a mark in each of its granules.
#pragma once

#include "mover/policies/spill.hpp"
#include "program.hpp"

namespace model {

class MovingProgram {
 public:
  // What all programs have done, so that a test can tell what they cover.
  static inline std::set<std::string> sights;

  MovingProgram(unsigned seed, Fault fault, bool has_endless_stream)
      : random_(seed), fault_(fault), has_endless_stream_(has_endless_stream) {
    for (int region = 1; region <= kRegions.back(); ++region) regions::named(std::to_string(region));
    residency_.add(pool_);
    // Without overflow, a pool that would fail waits for every stream, as any allocator does.
    if (seed % 2 || has_endless_stream) pool_.set_overflow_limit(has_endless_stream ? kCapacity : 2 * kLimit);
    for (int count = 0; count < 3; ++count) streams_.push_back(device_.create_stream());
    device_.pause_failures(true);
    fault_.arm(device_);
  }

  bool met_fault() { return fault_.has_struck(device_); }

  void step(int number, int steps) {
    using Self = MovingProgram;
    static constexpr std::pair<void (Self::*)(), int> kSteps[] = {
        {&Self::allocate, 8}, {&Self::free_one, 4}, {&Self::launch, 8}, {&Self::hold, 2},
        {&Self::sleep, 3},    {&Self::wake, 2},     {&Self::spill, 2},  {&Self::trim, 1},
        {&Self::capture, 2},  {&Self::replay, 2},   {&Self::lend, 1}};
    if (has_endless_stream_ && !never_ && number >= steps / 2) begin_endless_work();
    int draw = static_cast<int>(below(35));
    for (auto [action, share] : kSteps)
      if ((draw -= share) < 0) {
        (this->*action)();
        break;
      }
    check();
  }

  void finish() {
    fault_.disarm(device_);
    never_ = 0;
    if (capturing_) capture();
    device_.finish_all();
    while (!graphs_.empty()) drop_graph(graphs_.begin());
    pool_.set_limit(kCapacity);
    for (Block& block : live_)
      if (std::exchange(block.loan, {}).size()) pool_.end_loan(block.start);
    for (Block& block : live_) {
      require(work({.words = {block.start}, .kernel = 1}, [] {}), "work failed with no fault");
      block.is_discarded = false;
      check_marks(block);
    }
    while (!live_.empty()) free(live_.begin());
    for (Pool* pool : {&pool_, &pinned_}) pool->trim(Pool::Trim::all);
    check();
    require(device_.report().mapped_bytes == 0 && device_.memory().free == kCapacity, "memory leaked");
  }

 private:
  static constexpr size_t kCapacity = 1024 * kMiB, kLimit = 64 * kMiB, kStride = kMiB;
  // The last shares its heap with the second.
  static constexpr std::array<RegionId, 4> kRegions{0, 1, 2, 1 + Heap::kForRegions};

  struct Block {
    Address start;
    size_t size;
    RegionId region;
    Stream stream;
    uint8_t value = 0;
    bool is_discarded = false;  // and perhaps unmapped
    int graphs = 0;
    Extents loan{};  // where it lay when it was lent
  };
  struct Graph {
    uint64_t handle;
    Address input;
    Stream stream;
  };

  PoolSetting setting_for(Kind kind, size_t limit) {
    return {.driver = device_,
            .captures = captures_,
            .owners = owners_,
            .kind = kind,
            .device = 0,
            .maps_pages = kind == Kind::device,
            .capacity = kCapacity,
            .limit = limit,
            .reclaim = [](int, size_t, Cost) { return size_t{0}; },
            .find_line = [](bool) { return std::string(); },
            .has_guards = false,
            .page_rules = kSmallRules,
            .keeper = &pager_,
            .is_watched = true};
  }

  unsigned below(size_t bound) { return static_cast<unsigned>(random_() % bound); }
  Ledger& ledger() {
    return *pool_.with_ledger([](Ledger& ledger) { return &ledger; });
  }
  Block& block_at(Address start) { return *std::ranges::find(live_, start, &Block::start); }
  Range::Rest rest_of(const Block& block) {
    return Mover(residency_).live_block_at(block.start)->range->rest;
  }
  bool is_on_card(const Block& block) {
    Mover mover(residency_);
    return std::ranges::all_of(mover.pages_of({*mover.live_block_at(block.start)}),
                               vrampool::core::is_on_card);
  }
  // One that work outside the capture may use.
  Block* some_block() {
    Block* block = live_.empty() ? nullptr : &live_[below(live_.size())];
    return block && (!capturing_ || block->stream != capturing_->stream) ? block : nullptr;
  }

  template <class Call>
  bool attempt(Call call) {
    try {
      Fault::Exposure exposure(fault_, device_);
      return call(), true;
    } catch (const Error& error) {
      std::string text = error.what();
      require(error.status != VRAMPOOL_DRIVER_ERROR || text.ends_with("fail this call") ||
                  text.starts_with("can't sleep"),
              text);
      if (text.starts_with("can't sleep")) sights.insert("a sleep met work");
    } catch (const std::bad_alloc&) {
    }
    return false;
  }

  // As the watch does. False if the call is refused.
  bool work(const Names& named, const std::function<void()>& call) {
    std::optional<WorkScope> scope;
    std::unique_ptr<Pager::Lap> lap;
    auto name = [&](Names& names) {
      names.kernel = named.kernel, names.is_graph = named.is_graph, names.stream = named.stream;
      for (Address word : named.words) names.add(word);
    };
    return attempt([&] { scope.emplace(residency_, sleeper_), lap = pager_.prepare_for(name); }) &&
           (call(), true);
  }

  template <class Visit>
  static void for_each_mark(const Block& block, Visit visit) {
    for (size_t offset = 0; offset < block.size - 1; offset += kStride) visit(block.start + offset);
    visit(block.start + block.size - 1);
  }

  void begin_endless_work() {
    Stream endless = device_.create_stream();
    device_.hold(endless, true);
    if (work({}, [&] { device_.launch({}, endless); })) never_ = device_.record_event(endless);
  }

  Address take(size_t size, RegionId region, Stream stream) {
    Address start = 0;
    regions::set_for_this_thread(regions::enter(region));
    attempt([&] { start = pool_.allocate({size, {stream, Life::lasting}, 0}); });
    return start;
  }

  void allocate() {
    size_t size = below(3) ? (1 + below(12)) * 2 * kMiB - below(2) * 300'000 : 1 + below(3 * kMiB);
    Block block{0, size, kRegions[below(kRegions.size())], streams_[below(streams_.size())]};
    if (ledger().asleep + ledger().in_use > 3 * kLimit) return free_one();
    if (capturing_ && block.stream == capturing_->stream) return;
    if (!(block.start = take(size, block.region, block.stream))) {
      require(met_fault() || !has_endless_stream_, "a false out-of-memory");
      return;
    }
    block.value = static_cast<uint8_t>(1 + below(255));
    for_each_mark(block, [&](Address mark) { device_.fill(mark, 1, block.value, block.stream); });
    live_.push_back(block);
  }

  void launch() {
    Block* block = some_block();
    if (!block) return;
    bool is_hidden = !block->is_discarded && below(3) == 0, was_on_card = is_on_card(*block);
    std::array<Address, 2> table{block->start, 0};
    SimulatedDriver::Kernel kernel{.size = block->size, .stride = kStride};
    is_hidden ? void(kernel.table = reinterpret_cast<Address>(table.data()))
              : kernel.arrays.push_back(block->start);
    if (below(4) == 0) kernel.stale = {live_[below(live_.size())].start + below(512), last_freed_};
    uint64_t out_before = ledger().paging.out;
    if (!work({.words = kernel.arguments(), .kernel = 1 + below(3), .stream = block->stream},
              [&] { device_.launch(kernel, block->stream); })) {
      require(met_fault() || residency_.is_asleep(), "a launch was refused");
      return;
    }
    ++block->value;
    if (std::exchange(block->is_discarded, false)) sights.insert("a block came back as zeros");
    if (!was_on_card && is_on_card(*block)) sights.insert("a block came back");
    if (ledger().paging.out > out_before) sights.insert("a block made way");
    if (!is_on_card(*block))
      sights.insert(is_hidden ? "a hidden pointer led off the card" : "a block was used where it lay");
  }

  void hold() { device_.hold(streams_[below(streams_.size())], below(3) == 0); }

  void free_one() {
    if (Block* block = some_block(); block && block->graphs == 0 && block->loan.empty())
      free(live_.begin() + (block - live_.data()));
  }

  // Its work may be unfinished, if it is not checked first.
  void free(std::vector<Block>::iterator block) {
    if (!residency_.is_asleep() && below(4)) check_marks(*block);
    if (!is_on_card(*block)) sights.insert("a block was freed off the card");
    if (!attempt([&] { require(pool_.free(block->start), "a block was not found"); })) return;
    last_freed_ = block->start;
    live_.erase(block);
  }

  std::vector<RegionId> some_regions(unsigned one_in) {
    std::vector<RegionId> chosen;
    for (RegionId region : kRegions)
      if (region && below(one_in) == 0) chosen.push_back(region);
    return chosen;
  }

  void sleep() {
    SleepOrder order{some_regions(3), some_regions(6), Seconds(2)};
    if (below(4))
      for (Stream stream : streams_) device_.hold(stream, false);
    bool has_slept = attempt([&] { sleeper_.sleep(order, {pinned_, 0, 1}); });
    for (Block& block : live_) {
      bool discards = std::ranges::count(order.discarded, block.region);
      bool is_chosen = block.loan.empty() &&
                       (discards || order.regions.empty() || std::ranges::count(order.regions, block.region));
      Range::Rest rest = rest_of(block);
      require(!has_slept || !is_chosen ||
                  (discards ? rest == Range::Rest::discarded : rest != Range::Rest::awake),
              "a block stayed awake");
      if (rest != Range::Rest::discarded) continue;
      require(block.is_discarded || (is_chosen && discards), "another block was discarded");
      block.is_discarded = true, block.value = 0;
    }
    bool is_any_lent = std::ranges::any_of(live_, [](const Block& block) { return !block.loan.empty(); });
    require(!has_slept || !order.regions.empty() || is_any_lent || ledger().reserved == 0,
            "a process that sleeps has pages");
  }

  void wake() {
    WakeOrder order{some_regions(3)};
    size_t asleep = ledger().asleep;
    if (!attempt([&] { sleeper_.wake(order); })) {
      require(ledger().asleep == asleep, "only some woke");
      return void(sights.insert("a wake had no room"));
    }
    for (Block& block : live_)
      if (block.region && (order.regions.empty() || std::ranges::count(order.regions, block.region))) {
        require(rest_of(block) == Range::Rest::awake, "a block slept on");
        block.is_discarded = false;
      }
  }

  void spill() {
    Block* block = some_block();
    if (!block) return;
    bool has_left = false;
    if (below(3) == 0) return void(attempt([&] { unspill(residency_, pager_, pool_, block->start); }));
    attempt([&] { has_left = vrampool::core::spill(residency_, block->start, Seconds(1)); });
    if (has_left) sights.insert("a block spilled");
  }

  // A full one waits for every stream.
  void trim() {
    auto how = never_ ? Pool::Trim::to_floor : static_cast<Pool::Trim>(below(3));
    if (!capturing_) attempt([&] { (below(4) ? pool_ : pinned_).trim(how); });
  }

  void lend() {
    Block* block = some_block();
    if (!block || met_fault()) return;
    if (!std::exchange(block->loan, {}).empty()) return pool_.end_loan(block->start);
    work({.words = {block->start}}, [&] {
      pool_.begin_loan(block->start, ++loans_);
      block->loan = device_.extents(block->start, block->size);
      block->is_discarded = false;
    });
  }

  // The graph adds to a block, and uses a temporary one.
  void capture() {
    if (capturing_) {
      Stream stream = capturing_->stream;
      captures_.end_watched(stream, false, [&] { capturing_->handle = device_.end_capture(stream); });
      return graphs_.push_back(*std::exchange(capturing_, std::nullopt));
    }
    if (graphs_.size() > 1) return drop_graph(graphs_.begin() + below(graphs_.size()));
    Block* input = some_block();
    auto begin = [&] { return device_.begin_capture(input->stream), true; };
    if (!input || !work({}, [&] { captures_.begin_watched(input->stream, 0, 0, begin); })) return;
    capturing_ = {0, 0, input->stream};
    SimulatedDriver::Kernel kernel{{input->start}, 0, input->size, kStride};
    if (work({.words = kernel.arguments(), .kernel = 1}, [&] { device_.launch(kernel, input->stream); }))
      capturing_->input = input->start, ++input->graphs;
    kernel.size = (1 + below(6)) * 2 * kMiB;
    if (!(kernel.arrays[0] = take(kernel.size, input->region, input->stream))) return;
    device_.launch(kernel, input->stream);
    pool_.free(kernel.arrays[0]);
  }

  void replay() {
    if (graphs_.empty()) return;
    Graph& graph = graphs_[below(graphs_.size())];
    if (capturing_ && capturing_->stream == graph.stream) return;
    uint64_t in_before = ledger().paging.in;
    Names names{.words = device_.arguments_of_graph(graph.handle), .kernel = graph.handle, .is_graph = true};
    bool was_asleep = residency_.is_asleep();
    if (!work(names, [&] { device_.launch_graph(graph.handle, graph.stream); }) || !graph.input) return;
    ++block_at(graph.input).value;
    block_at(graph.input).is_discarded = false;
    if (!was_asleep && ledger().paging.in > in_before) sights.insert("a graph brought its memory back");
  }

  void drop_graph(std::vector<Graph>::iterator graph) {
    device_.destroy_graph(graph->handle);
    if (graph->input) --block_at(graph->input).graphs;
    graphs_.erase(graph);
  }

  void check_marks(const Block& block) {
    if (block.is_discarded) return;
    device_.synchronize(block.stream);
    for_each_mark(block, [&](Address mark) {
      require(*reinterpret_cast<const uint8_t*>(mark) == block.value, "a block's bytes changed");
    });
  }

  void check() {
    SimulatedDriver::Report report = device_.report();
    if (!report.violations.empty()) require(false, report.violations.front());
    require(!never_ || !device_.has_finished(never_), "the host waited for the endless stream");
    require(residency_.gate.try_enter() ? (residency_.gate.leave(), !residency_.is_asleep())
                                        : residency_.is_asleep(),
            "the gate is wrong");
    size_t live = 0, taken = kCapacity - device_.memory().free;
    for (const Block& block : live_) {
      live += round_up(block.size, kAlignment);
      // It throws for a byte that is not mapped.
      if (!residency_.is_asleep() && !block.is_discarded) device_.extents(block.start, block.size);
      require(block.loan.empty() || device_.extents(block.start, block.size) == block.loan,
              "a lent block moved");
    }
    const Ledger& books = ledger();
    require(taken == books.on_card() || (taken > books.on_card() && met_fault()),
            "the books differ from the driver's");
    require(books.in_use + books.asleep == live && books.in_use <= books.reserved &&
                books.on_card() <= pool_.limit(),
            "the books are wrong");
    if (books.overflow > 0 && pool_.overflow_limit() > 0) sights.insert("the pool overflowed");
  }

  std::mt19937 random_;
  Fault fault_;
  const bool has_endless_stream_;
  SimulatedDriver device_{1, kCapacity};
  DeviceScope scope_{device_, 0};
  Captures captures_{device_};
  Owners owners_;
  Residency residency_;
  Sleeper sleeper_{residency_};
  Pager pager_{residency_, sleeper_};
  Pool pinned_{setting_for(Kind::pinned, kCapacity)}, pool_{setting_for(Kind::device, kLimit)};
  std::vector<Stream> streams_;
  std::vector<Block> live_;
  std::vector<Graph> graphs_;
  std::optional<Graph> capturing_;
  Event never_ = 0;
  Address last_freed_ = 0;
  LoanTag loans_ = 0;
};

}  // namespace model
