#include "mover/policies/pager.hpp"

#include <set>

#include "pool/messages.hpp"

namespace vrampool::core {

using namespace std::chrono_literals;

void Pager::as_work(const std::function<void()>& action) { WorkScope(residency_, sleeper_), action(); }

void Pager::release_spare_host_pages() noexcept {
  residency_.for_each_pool([&](Pool& pool) { residency_.host_pages_of(pool).release_spares(); });
}

auto Pager::find(const Mover& mover, const Names& names) const -> Named {
  Named named;
  std::vector<Address> elsewhere;
  for (Address word : names.words) {
    if (!mover.is_to_heed(word)) continue;
    if (std::optional<BlockAt> block = mover.live_block_at(word))
      named.blocks.push_back(*block);
    else if (names.is_graph)
      elsewhere.push_back(word);  // what its capture made and freed is in no block
  }
  std::ranges::sort(named.blocks, {}, [](BlockAt block) { return block.range->start; });
  named.blocks.erase(std::ranges::unique(named.blocks, {}, &BlockAt::range).begin(), named.blocks.end());
  named.of_graphs = mover.pages_of_graphs_at(elsewhere);
  return named;
}

void Pager::prepare(const std::function<void(Names&)>& name, bool insists) {
  Names names{residency_.addresses_to_heed()};
  name(names);
  bool is_any_away = false, is_worth_a_try = false, is_any_asleep = false;
  residency_.for_each_pool([&](Pool& pool) { is_any_away |= pool.has_any_away(); });
  if (is_any_away && names.words.empty()) return;
  {
    Mover mover(residency_);  // if nothing is away any more, it tells the watch so
    Named named = find(mover, names);
    uint32_t now = mover.note_launch();
    for (BlockAt block : named.blocks) {
      forecast_.note_use(*block.range, names.kernel, now);
      is_any_asleep |= !block.range->is_awake();
    }
    const Setback& setback = setbacks_[names.kernel != 0];
    is_worth_a_try =
        !std::ranges::all_of(either(mover.pages_of(named.blocks), named.of_graphs), is_on_card) &&
        (insists || mover.sum_of(&Ledger::in_use) < setback.in_use || Clock::now() > setback.until);
  }
  if (!is_worth_a_try || Gate::depth() > 1) return is_any_asleep ? wake_named(names) : void();

  residency_.gate.leave();
  try {
    fetch(names);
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
  wake_named(names);
}

// A part of a block that sleeps would take room, and still count as asleep. So those come whole or not at
// all.
PageList Pager::worth_fetching(const Mover& mover, const Named& named,
                               const std::function<size_t(Pool&)>& room_of) const {
  std::set<PageAt> pages(named.of_graphs.begin(), named.of_graphs.end());
  std::map<Pool*, size_t> rooms;
  for (BlockAt block : named.blocks) {
    PageList own =
        only(off_card(mover.pages_of({block})), [&](const PageAt& page) { return !pages.contains(page); });
    if (own.empty()) continue;
    if (!rooms.contains(block.pool)) rooms[block.pool] = room_of(*block.pool);
    size_t& room = rooms[block.pool];
    if (!block.range->is_awake() && bytes_of(own) > room) continue;
    room -= std::min(room, bytes_of(own));
    pages.insert(own.begin(), own.end());
  }
  return {pages.begin(), pages.end()};
}

void Pager::fetch(const Names& names) {
  constexpr Clock::duration kPause = 100ms;
  Standstill standstill(residency_);
  if (residency_.is_asleep() || !reach_soon(standstill)) return;
  Mover mover(residency_);
  // A copy touches each byte once, so nothing should make way for it.
  bool may_evict = names.kernel != 0;
  Setback& setback = setbacks_[may_evict] = {Clock::now() + kPause, mover.sum_of(&Ledger::in_use)};
  mover.note_standstill();
  Named named = find(mover, names);
  auto room_now = [&](Pool& pool) { return mover.room_on_card(pool); };
  auto room_at_best = [&](Pool& pool) {
    const Budget& budget = mover.budget_of(pool);
    return room_now(pool) +
           std::min(budget.ledger.on_card(), budget.ledger.unused() + (may_evict ? budget.host_room() : 0));
  };
  make_room(mover, worth_fetching(mover, named, room_at_best), may_evict, mover.pages_of(named.blocks));
  Mover::Plan plan = mover.plan_return(worth_fetching(mover, named, room_now));
  plan.to_host.clear();
  mover.move_in(plan);
  if (!plan.to_card.empty()) setback = {};
}

// Those that have come back, and those that were discarded, which must have memory wherever there is some.
void Pager::wake_named(const Names& names) {
  Mover mover(residency_);
  Blocks blocks = find(mover, names).blocks;
  std::erase_if(blocks, [&](BlockAt block) {
    return block.range->is_awake() || (block.range->rest == Range::Rest::asleep &&
                                       !std::ranges::all_of(mover.pages_of({block}), is_on_card));
  });
  if (blocks.empty()) return;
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
  make_room(mover, pages, is_still, pages);
  Mover::Plan plan = mover.plan_return(pages);
  // A gap between blocks that sleep is better than a failure, since the card may have no other.
  PageList shared = only(without(pages, mover.own_pages(block)), is_on_host);
  if (!mover.has_room_for(plan, true, shared)) return false;
  mover.move_in(plan);
  mover.wake(pages, {});
  warn_of_overflow(mover);
  return true;
}

// Nothing tells long work from endless work, such as a posted receive that waits for this very thread. So
// work that has outlasted one wait is not waited for again, and waits that come to nothing take a tenth of
// the time at most.
bool Pager::reach_soon(Standstill& standstill) {
  constexpr Clock::duration kMoment = 2ms, kLeastPatience = 250ms, kMostPatience = 2s;
  const PoolSetting& setting = residency_.first_pool()->setting();
  if (!setting.is_watched || Gate::depth() > 0 || !setting.captures.open().empty()) return false;
  DeviceScope scope(setting.driver, device_in_use(setting.driver));
  if (stuck_ && (stuck_->poll(), stuck_->finished() == 0)) return false;
  stuck_.reset();

  Clock::time_point began = Clock::now();
  bool is_patient = began >= impatient_until_;
  patience_ = std::max(patience_, kLeastPatience);
  if (!standstill.reach(began + (is_patient ? patience_ : kMoment))) {
    if (is_patient)
      patience_ = std::max(patience_ / 8 * 7, std::min(4 * (Clock::now() - began), kMostPatience));
    return true;
  }
  if (is_patient) {
    impatient_until_ = Clock::now() + 9 * (Clock::now() - began);
    patience_ = std::min(2 * patience_, kMostPatience);
  }
  Fences fences(setting.driver, setting.captures);
  if (fences.record()) stuck_.emplace(std::move(fences));
  return false;
}

// From the pools' unused pages, and then by eviction, which needs a standstill.
void Pager::make_room(Mover& mover, const PageList& wanted, bool may_evict, const PageList& spared) {
  PageList away = off_card(wanted);
  for (Pool* pool : mover.pools()) {
    size_t bytes = bytes_of(away, pool);
    auto missing = [&] { return bytes == 0 ? 0 : bytes - std::min(bytes, mover.room_on_card(*pool)); };
    if (size_t lacking = missing()) mover.release_unused(*pool, lacking);
    size_t lacking = may_evict && mover.budget_of(*pool).host_room() > 0 ? missing() : 0;
    if (lacking == 0) continue;
    // A little more spares the next small request a standstill.
    size_t least = std::min(64 * kMiB, mover.budget_of(*pool).ledger.on_card() / 32);
    mover.move_out(coldest(mover, *pool, std::max(lacking, least), spared), Mover::As::overflow, nullptr,
                   [] {});
    warn_of_overflow(mover);
  }
}

// A page is needed when the first of its blocks is. Pages of graphs stay, since nothing tells when those are.
PageList Pager::coldest(const Mover& mover, Pool& pool, size_t bytes, const PageList& spared) const {
  std::map<PageAt, uint32_t> next_uses;
  for (BlockAt block : mover.blocks_where([&](BlockAt one) { return one.pool == &pool; })) {
    uint32_t next = block.range->is_awake() ? forecast_.next_use(*block.range, mover.launches()) : UINT32_MAX;
    for (const PageAt& page : mover.pages_of({block}))
      if (is_on_card(page)) next_uses[page] = std::min(next_uses.try_emplace(page, next).first->second, next);
  }
  for (const PageList& pages :
       {spared, mover.immovable_pages(), mover.pages_of_graphs([](RegionId) { return true; })})
    for (const PageAt& page : pages) next_uses.erase(page);

  std::vector<std::pair<PageAt, uint32_t>> latest_first(next_uses.begin(), next_uses.end());
  std::ranges::stable_sort(latest_first, std::greater(), [](const auto& entry) { return entry.second; });
  PageList chosen;
  size_t host_room = mover.budget_of(pool).host_room(), found = 0;
  for (const auto& [page, next] : latest_first)
    if (found < bytes && found + page.span.size <= host_room) found += chosen.emplace_back(page).span.size;
  std::ranges::sort(chosen);
  return chosen;
}

void Pager::warn_of_overflow(const Mover& mover) {
  for (Pool* pool : mover.pools()) {
    const Budget& budget = mover.budget_of(*pool);
    if (!warn || budget.overflow_limit == 0 || budget.ledger.overflow == 0 ||
        has_warned_[pool->setting().device])
      continue;
    has_warned_[pool->setting().device] = true;
    warn(title_of(pool->setting()) + " is full at " +
         format_size(std::min(budget.limit, budget.ledger.on_card() + mover.room_on_card(*pool))) +
         ", and has begun to overflow into host memory. Moving blocks back and forth takes time");
  }
}

}  // namespace vrampool::core
