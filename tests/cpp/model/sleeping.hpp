// A random program whose regions sleep and wake, whose blocks spill, and whose pool overflows.
// Whatever fails meanwhile, each block keeps its address and a mark in each of its granules.
#pragma once

#include "program.hpp"
#include "sleep/moves.hpp"

namespace model {

class SleepingProgram {
 public:
  // What all programs have done, so that a test can tell what they cover.
  static inline std::set<std::string> sights;

  SleepingProgram(unsigned seed, Fault fault) : random_(seed), fault_(fault) {
    for (const char* name : {"one", "two"}) regions::named(name);
    pool_.expect_regions();
    if (seed % 2) pool_.set_overflow_limit(kLimit);
    for (int count = 0; count < 3; ++count) streams_.push_back(device_.create_stream());
    device_.pause_failures(true);
    fault_.arm(device_);
  }

  bool met_fault() { return fault_.has_struck(device_); }

  void step() {
    using Self = SleepingProgram;
    static constexpr void (Self::* kSteps[])() = {
        &Self::allocate, &Self::allocate, &Self::allocate, &Self::allocate, &Self::free_one, &Self::free_one,
        &Self::rewrite,  &Self::sleep,    &Self::wake,     &Self::spill,    &Self::trim};
    (this->*kSteps[below(std::size(kSteps))])();
    check();
  }

  void finish() {
    fault_.disarm(device_);
    pool_.set_limit(kCapacity);
    while (!live_.empty()) {
      std::vector<Move> moves{{&pool_, &region_of(live_.back())}};
      if (Pool::is_asleep(*moves[0].region)) wake(moves);
      check();
      free(live_.end() - 1);
    }
    for (Pool* pool : {&pool_, &pinned_}) pool->trim(Pool::Trim::all);
    check();
    require(device_.report().mapped_bytes == 0 && device_.memory().free == kCapacity, "memory leaked");
  }

 private:
  static constexpr size_t kCapacity = 1024 * kMiB, kLimit = 64 * kMiB, kStride = kMiB;

  struct Block {
    Address start;
    size_t size;
    RegionId region;
    Stream stream;
    uint8_t value = 0;
    bool is_spilled = false;
  };

  PoolSetting setting_for(Kind kind, size_t limit) {
    return {device_,
            captures_,
            owners_,
            kind,
            0,
            kind == Kind::device,
            kCapacity,
            limit,
            [](int, size_t, Cost) { return size_t{0}; },
            [](bool) { return std::string(); },
            false,
            kSmallRules};
  }

  unsigned below(size_t bound) { return static_cast<unsigned>(random_() % bound); }
  Region& region_of(const Block& block) {
    return **std::ranges::find(regions_ = pool_.regions(), block.region, &Region::id);
  }
  bool is_present(const Block& block) { return !block.is_spilled && region_of(block).is_awake(); }

  template <class Call>
  bool attempt(Call call) {
    try {
      Fault::Exposure exposure(fault_, device_);
      return call(), true;
    } catch (const Error& error) {
      std::string text = error.what();
      require(error.status != VRAMPOOL_DRIVER_ERROR || text.ends_with("fail this call") ||
                  text.ends_with("wake it first"),
              text);
      return false;
    }
  }

  template <class Visit>
  static void for_each_mark(const Block& block, Visit visit) {
    for (size_t offset = 0; offset < block.size; offset += kStride) visit(block.start + offset);
    visit(block.start + block.size - 1);
  }

  // Its stream may be held, so a sleep has to wait for these.
  void write(Block& block) {
    block.value = static_cast<uint8_t>(1 + below(255));
    device_.hold(block.stream, below(2));
    for_each_mark(block, [&](Address mark) { device_.fill(mark, 1, block.value, block.stream); });
  }

  void allocate() {
    size_t size = below(3) ? (1 + below(12)) * 2 * kMiB : 1 + below(3 * kMiB);
    Block block{0, size, static_cast<RegionId>(below(3)), streams_[below(streams_.size())]};
    size_t asleep = pool_.with_ledger([](Ledger& ledger) { return ledger.asleep + ledger.in_use; });
    if (asleep > kCapacity / 4) return free_one();
    regions::set_for_this_thread(regions::enter(block.region));
    if (!attempt([&] { block.start = pool_.allocate({size, {block.stream, Life::lasting}, 0}); })) return;
    require(region_of(block).is_awake(), "a region that sleeps gave a block");
    write(live_.emplace_back(block));
  }

  void rewrite() {
    if (live_.empty()) return;
    Block& block = live_[below(live_.size())];
    if (block.is_spilled && attempt([&] { pool_.unspill(block.start); })) {
      block.is_spilled = false;
      sights.insert("a block came back");
    }
    if (is_present(block)) write(block);
  }

  void free_one() {
    if (!live_.empty()) free(live_.begin() + below(live_.size()));
  }

  void free(std::vector<Block>::iterator block) {
    if (is_present(*block))
      check_marks(*block);
    else
      sights.insert("a block was freed off the card");
    if (attempt([&] { require(pool_.free(block->start), "a block was not found"); })) live_.erase(block);
  }

  std::vector<Move> some_regions(bool asleep) {
    std::vector<Move> moves;
    for (Region* region : pool_.regions())
      if (Pool::is_asleep(*region) == asleep && below(3)) moves.push_back({&pool_, region, below(6) == 0});
    return moves;
  }

  void sleep() {
    std::vector<Move> moves = some_regions(false);
    if (below(4)) device_.finish_all();
    attempt([&] {
      if (!put_to_sleep(moves, {pinned_, 0, 1}, Pool::Deadline::clock::now() + std::chrono::seconds(2)))
        sights.insert("a sleep met work");
    });
    for (const Move& move : moves) {
      require(Pool::is_asleep(*move.region) == Pool::is_asleep(*moves[0].region), "only some fell asleep");
      if (!Pool::is_asleep(*move.region)) continue;
      require(met_fault() || move.region->arena.reserved() == 0, "a region that sleeps has pages");
      for (Block& block : live_)
        if (move.discards && block.region == move.region->id) block.value = 0;
    }
  }

  void wake() { wake(some_regions(true)); }

  void wake(const std::vector<Move>& moves) {
    bool has_woken = attempt([&] { wake_up(moves, true); });
    for (const Move& move : moves) require(move.region->is_awake() == has_woken, "only some woke");
    if (!has_woken) sights.insert("a wake had no room");
    for (const Block& block : live_)
      if (is_present(block) && check_marks(block) && block.value == 0) sights.insert("a block woke as zeros");
  }

  void spill() {
    if (live_.empty()) return;
    Block& block = live_[below(live_.size())];
    device_.synchronize(block.stream);
    attempt([&] { block.is_spilled |= pool_.spill(block.start, false) > 0; });
  }

  void trim() {
    attempt([&] { (below(4) ? pool_ : pinned_).trim(static_cast<Pool::Trim>(below(3))); });
  }

  bool check_marks(const Block& block) {
    device_.synchronize(block.stream);
    for_each_mark(block, [&](Address mark) {
      require(*reinterpret_cast<const uint8_t*>(mark) == block.value, "a block's bytes changed");
    });
    return true;
  }

  void check() {
    SimulatedDriver::Report report = device_.report();
    if (!report.violations.empty()) require(false, report.violations.front());
    size_t present = 0, absent = 0;
    for (const Block& block : live_)
      (is_present(block) ? present : absent) += round_up(block.size, kAlignment);
    size_t limit = pool_.limit(), most_overflow = pool_.overflow_limit(),
           taken = kCapacity - device_.memory().free;
    pool_.with_ledger([&](Ledger& ledger) {
      require(taken == ledger.on_card() || (taken > ledger.on_card() && met_fault()),
              "the books differ from the driver's");
      require(ledger.in_use == present && ledger.asleep == absent && present <= ledger.reserved &&
                  ledger.on_card() <= limit && ledger.overflow <= most_overflow,
              "the books are wrong");
      if (ledger.overflow > 0) sights.insert("the pool overflowed");
    });
  }

  std::mt19937 random_;
  Fault fault_;
  SimulatedDriver device_{1, kCapacity};
  DeviceScope scope_{device_, 0};
  Captures captures_{device_};
  Owners owners_;
  Pool pinned_{setting_for(Kind::pinned, kCapacity)}, pool_{setting_for(Kind::device, kLimit)};
  std::vector<Stream> streams_;
  std::vector<Region*> regions_;
  std::vector<Block> live_;
};

}  // namespace model
