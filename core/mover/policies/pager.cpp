#include "mover/policies/pager.hpp"

#include <set>

namespace vrampool::core {
namespace {

// A part of a block that sleeps would take room, and still count as asleep. So those come whole or not at
// all.
PageList pages_to_fetch(const Mover& mover, const std::vector<Wanted>& blocks, const PageList& of_graphs,
                        const std::function<size_t(Pool&)>& room_of) {
  std::set<PageAt> pages(of_graphs.begin(), of_graphs.end());
  std::map<Pool*, size_t> rooms;
  for (auto [block, most] : blocks) {
    PageList own =
        only(off_card(mover.pages_of({block})), [&](const PageAt& page) { return !pages.contains(page); });
    for (size_t bytes = bytes_of(own); bytes > most; own.pop_back()) bytes -= own.back().span.size;
    if (own.empty()) continue;
    if (!rooms.contains(block.pool)) rooms[block.pool] = room_of(*block.pool);
    size_t& room = rooms[block.pool];
    if (!block.range->is_awake() && bytes_of(own) > room) continue;
    room -= std::min(room, bytes_of(own));
    pages.insert(own.begin(), own.end());
  }
  return {pages.begin(), pages.end()};
}

}  // namespace

void Pager::as_work(const std::function<void()>& action) { WorkScope(residency_, sleeper_), action(); }

void Pager::release_spare_host_pages() noexcept {
  residency_.for_each_pool([&](Pool& pool) { residency_.host_pages_of(pool).release_spares(); });
}

auto Pager::find(const Mover& mover, const Names& names) const -> Named {
  Named named;
  std::vector<Address> elsewhere;
  Span heeded = mover.addresses_to_heed();
  for (Address word : names.words) {
    if (word - heeded.start >= heeded.size) continue;
    if (std::optional<BlockAt> block = mover.live_block_at(word))
      named.blocks.push_back(*block);
    else if (names.is_graph)
      elsewhere.push_back(word);  // what its capture made and freed is in no block
  }
  std::ranges::sort(named.blocks, {}, [](BlockAt block) { return block.range->start; });
  named.blocks.erase(std::ranges::unique(named.blocks, {}, &BlockAt::range).begin(), named.blocks.end());
  if (!elsewhere.empty()) named.of_graphs = off_card(mover.pages_of_graphs_at(elsewhere));
  return named;
}

Launch Pager::launch_of(const Mover& mover, const Named& named, const Names& names) const {
  size_t of_graphs = bytes_of(named.of_graphs);
  Launch launch{names.kernel, of_graphs, of_graphs, of_graphs};
  for (BlockAt block : named.blocks) {
    size_t bytes = mover.bytes_off_card(block);
    launch.bytes += block.range->size;
    launch.off_card += bytes;
    launch.newly_visited += block.range->is_newly_visited ? bytes : 0;
  }
  if (!named.blocks.empty() && mover.is_paging()) launch.pool = named.blocks[0].pool;
  return launch;
}

auto Pager::look_at(const Names& names, bool insists) -> Look {
  Mover mover(residency_);  // if nothing is away any more, it tells the watch so
  notices.note_paging(mover, times_.collect(mover));
  Named named = find(mover, names);
  Look look{.resumed = chooser_.note_launch(mover, named.blocks, names.kernel)};
  look.is_any_asleep = !std::ranges::all_of(named.blocks, &Range::is_awake, &BlockAt::range);
  Launch launch = launch_of(mover, named, names);
  const Setback& setback = setbacks_[names.kernel != 0];
  look.wants_fetch =
      launch.off_card > 0 &&
      (insists || mover.sum_of(&Ledger::in_use) < setback.in_use || Clock::now() > setback.until) &&
      (!named.of_graphs.empty() || !to_fetch(mover, named, launch).empty());
  if (times_.is_worth_timing(launch)) look.to_time = launch;
  return look;
}

auto Pager::prepare(const std::function<void(Names&)>& name, bool insists) -> std::unique_ptr<Lap> {
  Names names{residency_.addresses_to_heed()};
  names.words.reserve(128);
  name(names);
  bool is_any_away = false;
  residency_.for_each_pool([&](Pool& pool) { is_any_away |= pool.has_any_away(); });
  if (is_any_away && names.words.empty()) return nullptr;
  Look look = look_at(names, insists);
  if (!look.wants_fetch || Gate::depth() > 1)
    return begin_lap(look.is_any_asleep ? wake_named(names) : look.to_time, names.stream);

  residency_.gate.leave();
  try {
    Standstill standstill(residency_);
    if (!residency_.is_asleep() && reach_soon(standstill)) fetch(names, look.resumed);
  } catch (const std::exception&) {
    // All is whole, and mapped or else behind the closed gate.
  }
  try {
    if (!residency_.gate.try_enter()) sleeper_.enter_gate();
  } catch (...) {
    residency_.gate.enter_anyway();
    throw;
  }
  // Another thread may have discarded any of its blocks meanwhile.
  name(names = {residency_.addresses_to_heed()});
  return begin_lap(wake_named(names), names.stream);
}

std::vector<Wanted> Pager::to_fetch(Mover& mover, const Named& named, const Launch& launch) {
  std::optional<double> passes = launch.kernel ? times_.passes_of(mover, launch) : 1;
  std::vector<Wanted> wanted;
  for (BlockAt block : named.blocks) {
    if (mover.bytes_off_card(block) == 0) continue;
    size_t bytes =
        passes && block.range->is_awake() ? chooser_.worth_fetching(mover, block, *passes) : SIZE_MAX;
    if (bytes > 0) wanted.push_back({block, bytes});
  }
  return wanted;
}

// At a standstill.
void Pager::fetch(const Names& names, uint32_t resumed) {
  constexpr std::chrono::milliseconds kPause(100);
  Mover mover(residency_);
  notices.note_paging(mover, times_.collect(mover));
  Named named = find(mover, names);
  std::vector<Wanted> blocks = to_fetch(mover, named, launch_of(mover, named, names));
  if (blocks.empty() && named.of_graphs.empty()) return;

  // A copy touches each byte once, so nothing should make way for it.
  bool may_evict = names.kernel != 0;
  setbacks_[may_evict] = {Clock::now() + kPause, mover.sum_of(&Ledger::in_use)};
  mover.note_standstill();
  auto room_at_best = [&](Pool& pool) {
    const Budget& budget = mover.budget_of(pool);
    return mover.room_on_card(pool) +
           std::min(budget.ledger.on_card(), budget.ledger.unused() + (may_evict ? budget.host_room() : 0));
  };
  PageList needed = pages_to_fetch(mover, blocks, named.of_graphs, room_at_best);
  Chooser::Ahead ahead;
  if (may_evict && !blocks.empty() && blocks[0].block.range->is_awake())
    ahead = chooser_.to_fetch_ahead(mover, *blocks[0].block.pool, bytes_of(needed), resumed);
  PageList early = mover.pages_of(ahead.blocks), wanted = either(needed, off_card(early));
  PageList evicted =
      make_room(mover, wanted, may_evict, either(mover.pages_of(named.blocks), early), ahead.kept_unused);
  Mover::Plan plan = mover.plan_return(wanted, true, evicted);
  if (plan.to_card.size() < wanted.size()) {
    auto room = [&](Pool& pool) { return mover.room_on_card(pool) + bytes_of(evicted, &pool); };
    plan = mover.plan_return(pages_to_fetch(mover, blocks, named.of_graphs, room), true, evicted);
  }
  plan.to_host.clear();
  move(mover, plan, evicted);
}

// Those that have come back, and those that were discarded, which must have memory wherever there is some.
// Returns the launch if it is worth timing.
Launch Pager::wake_named(const Names& names) {
  Mover mover(residency_);
  Named named = find(mover, names);
  Launch launch = launch_of(mover, named, names);
  Blocks& blocks = named.blocks;
  std::erase_if(blocks, [&](BlockAt block) {
    return block.range->is_awake() || (block.range->rest == Range::Rest::asleep &&
                                       !std::ranges::all_of(mover.pages_of({block}), is_on_card));
  });
  if (blocks.empty()) return times_.is_worth_timing(launch) ? launch : Launch{};
  PageList pages = mover.pages_of(blocks);
  make_room(mover, pages, false);
  auto map = [&](bool may_use_card) {
    Mover::Plan plan = mover.plan_return(pages, may_use_card);
    if (!mover.has_room_for(plan, true))
      mover.require_room_on_host(bytes_of(plan.to_host), mover.spare_host_pages());
    mover.move_in(plan);
  };
  try {
    if (!fits([&] { map(true); })) map(false);
  } catch (const Error& error) {
    throw Error(error.status,
                std::string("it names a discarded block that the card has no room for: ") + error.what());
  }
  mover.wake(pages, blocks);
  return {};
}

auto Pager::begin_lap(const Launch& launch, std::optional<Stream> stream) noexcept
    -> std::unique_ptr<Lap> try {
  if (!launch.pool || !stream) return nullptr;
  const PoolSetting& setting = launch.pool->setting();
  DeviceScope scope(setting.driver, setting.device);
  if (meets_capture(*stream, setting.driver)) return nullptr;
  return std::unique_ptr<Lap>(
      new Lap{*this, launch, *stream, {setting.driver, setting.driver.record_time(*stream)}});
} catch (const std::exception&) {
  return nullptr;
}

Pager::Lap::~Lap() {
  try {
    Driver& driver = launch.pool->setting().driver;
    DeviceScope scope(driver, launch.pool->setting().device);
    OwnedEvent end(driver, driver.record_time(stream));
    Mover mover(pager.residency_);
    pager.times_.add({launch, std::move(start), std::move(end)});
  } catch (const std::exception&) {
    // The kernel is timed at its next launch.
  }
}

bool Pager::admit(Pool& pool, Range& range) {
  BlockAt block{&pool, &range};
  Standstill standstill(residency_);
  bool wants_standstill = false;
  {
    Mover mover(residency_);
    PageList pages = mover.pages_of({block});
    wants_standstill =
        std::ranges::any_of(pages, is_on_host) || bytes_of(off_card(pages)) > mover.room_on_card(pool);
  }
  bool is_still = wants_standstill && reach_soon(standstill);
  Mover mover(residency_);
  if (is_still) mover.note_standstill();
  PageList pages = mover.pages_of({block});
  move(mover, {}, make_room(mover, pages, is_still, pages));
  Mover::Plan plan = mover.plan_return(pages);
  // A gap between blocks that sleep is better than a failure, since the card may have no other.
  PageList shared = only(without(pages, mover.own_pages(block)), is_on_host);
  if (!mover.has_room_for(plan, true, shared)) return false;
  mover.move_in(plan);
  mover.wake(pages, {});
  notices.note_overflow(mover);
  return true;
}

// Gives the pools' unused pages back. Returns those that must be evicted too, which needs a standstill.
PageList Pager::make_room(Mover& mover, const PageList& wanted, bool may_evict, const PageList& spared,
                          size_t kept_unused) {
  PageList away = off_card(wanted), evicted;
  for (Pool* pool : mover.pools()) {
    size_t bytes = bytes_of(away, pool);
    auto missing = [&] { return bytes == 0 ? 0 : bytes - std::min(bytes, mover.room_on_card(*pool)); };
    const Budget& budget = mover.budget_of(*pool);
    // `kept`: of its unused pages.
    auto choose = [&](size_t kept) -> PageList {
      size_t spare = budget.ledger.unused() - std::min(budget.ledger.unused(), kept);
      if (size_t lacking = std::min(missing(), spare)) mover.release_unused(*pool, lacking);
      size_t lacking = missing();
      if (lacking == 0 || !may_evict || budget.host_room() == 0) return {};
      if (kept == 0) chooser_.note_full(mover, *pool);
      // A little more spares the next small request a standstill.
      size_t least = std::min(128 * kMiB, budget.ledger.on_card() / 32);
      return chooser_.to_evict(mover, *pool, std::max(lacking, least), spared);
    };
    PageList chosen = choose(kept_unused);
    if (kept_unused > 0 && bytes_of(chosen) < missing()) chosen = choose(0);
    evicted = either(evicted, chosen);
  }
  return evicted;
}

void Pager::move(Mover& mover, const Mover::Plan& plan, const PageList& evicted) {
  size_t bytes = bytes_of(evicted) +
                 bytes_of(only(plan.to_card, [](const PageAt& page) { return !page.record->is_asleep; }));
  mover.move_in(plan, evicted);
  if (bytes > 0 || !plan.to_card.empty()) setbacks_ = {};
  notices.note_overflow(mover);
  notices.note_paging(mover, static_cast<double>(bytes) * mover.bus_seconds_per_byte());
}

}  // namespace vrampool::core
