#include "mover/policies/pager.hpp"

#include "pool/messages.hpp"

namespace vrampool::core {
namespace {

using namespace std::chrono_literals;

PageList off_card(const PageList& pages) { return only(pages, std::not_fn(is_on_card)); }

size_t in_use_of(const Mover& mover) {
  size_t bytes = 0;
  for (Pool* pool : mover.pools()) bytes += mover.budget_of(*pool).ledger.in_use;
  return bytes;
}

}  // namespace

void Pager::as_work(const std::function<void()>& action) { WorkScope(residency_, sleeper_), action(); }

void Pager::release_spare_host_pages() noexcept {
  residency_.for_each_pool([&](Pool& pool) { residency_.host_pages_of(pool).release_spares(); });
}

auto Pager::find(const Mover& mover, const Names& names) const -> Named {
  Named named;
  std::vector<Address> elsewhere;
  for (Address word : names.words)
    if (std::optional<BlockAt> block = mover.live_block_at(word))
      named.blocks.push_back(*block);
    else if (names.is_graph)
      elsewhere.push_back(word);
  std::ranges::sort(named.blocks, {}, [](BlockAt block) { return block.range->start; });
  named.blocks.erase(std::ranges::unique(named.blocks, {}, &BlockAt::range).begin(), named.blocks.end());
  // What a graph's capture made and freed is in no block.
  if (!elsewhere.empty())
    named.of_graphs = mover.pages_of_graphs([&](Heap& heap) {
      auto is_there = [&](Address word) { return heap.arena.pages()->has_address(word); };
      return heap.arena.page_bytes().off_card() > 0 && std::ranges::any_of(elsewhere, is_there);
    });
  return named;
}

void Pager::prepare(const Names& names, bool insists) {
  bool is_any_away = false, is_worth_a_try = false, is_any_asleep = false;
  residency_.for_each_pool([&](Pool& pool) { is_any_away |= pool.has_any_away(); });
  if (is_any_away && names.words.empty()) return;
  {
    Mover mover(residency_);  // if nothing is away any more, it tells the watch so
    Named named = find(mover, names);
    now_ = mover.note_launch();
    for (BlockAt block : named.blocks) {
      forecast_.note_use(*block.range, names.kernel, now_);
      is_any_asleep |= !block.range->is_awake();
    }
    const Setback& setback = setbacks_[names.kernel != 0];
    is_worth_a_try =
        !std::ranges::all_of(either(mover.pages_of(named.blocks), named.of_graphs), is_on_card) &&
        (insists || in_use_of(mover) < setback.in_use || Clock::now() > setback.until);
  }
  if (is_worth_a_try && Gate::depth() == 1) {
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
    is_any_asleep = true;  // perhaps, by another thread's doing meanwhile
  }
  if (is_any_asleep) wake_named(names);
}

void Pager::fetch(const Names& names) {
  constexpr Clock::duration kPause = 100ms;
  Standstill standstill(residency_);
  if (residency_.is_asleep() || !reach_soon(standstill)) return;
  Mover mover(residency_);
  Setback& setback = setbacks_[names.kernel != 0] = {Clock::now() + kPause, in_use_of(mover)};
  mover.note_standstill();
  Named named = find(mover, names);
  make_room(mover, either(mover.pages_of(named.blocks), named.of_graphs), names.kernel != 0);

  // A part of a block that sleeps would take room, and still count as asleep.
  PageList pages = named.of_graphs;
  std::map<Pool*, size_t> rooms;
  for (BlockAt block : named.blocks) {
    PageList own = without(off_card(mover.pages_of({block})), pages);
    if (own.empty()) continue;
    size_t& room =
        rooms.contains(block.pool) ? rooms[block.pool] : rooms[block.pool] = mover.room_on_card(*block.pool);
    if (!block.range->is_awake() && bytes_of(own) > room) continue;
    room -= std::min(room, bytes_of(own));
    pages = either(pages, own);
  }
  Mover::Plan plan = mover.plan_return(pages, true);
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
  if (!fits([&] { mover.move_in(mover.plan_return(pages, false)); }))
    mover.move_in(mover.plan_return(pages, false, false));
  mover.wake(pages, blocks);
}

bool Pager::admit(Pool& pool, Range& block) {
  Standstill standstill(residency_);
  bool wants_standstill = false;
  {
    Mover mover(residency_);
    PageList pages = mover.pages_of({{&pool, &block}});
    wants_standstill =
        std::ranges::any_of(pages, is_on_host) || bytes_of(off_card(pages)) > mover.room_on_card(pool);
  }
  bool is_still = wants_standstill && reach_soon(standstill);
  Mover mover(residency_);
  if (is_still) mover.note_standstill();
  PageList pages = mover.pages_of({{&pool, &block}});
  make_room(mover, pages, is_still);
  Mover::Plan plan = mover.plan_return(pages, is_still);
  if (!mover.has_room_for(plan, true)) return false;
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
void Pager::make_room(Mover& mover, const PageList& wanted, bool may_evict) {
  PageList away = off_card(wanted);
  for (Pool* pool : mover.pools()) {
    size_t bytes = bytes_of(away, pool);
    auto missing = [&] { return bytes == 0 ? 0 : bytes - std::min(bytes, mover.room_on_card(*pool)); };
    if (size_t lacking = missing()) mover.release_unused(*pool, lacking);
    size_t lacking = may_evict && mover.budget_of(*pool).host_room() > 0 ? missing() : 0;
    if (lacking == 0) continue;
    // A little more spares the next small request a standstill.
    size_t least = std::min(64 * kMiB, mover.budget_of(*pool).ledger.on_card() / 32);
    mover.move_out(coldest(mover, *pool, std::max(lacking, least), wanted), Mover::As::overflow, nullptr,
                   [] {});
    warn_of_overflow(mover);
  }
}

// A page is needed when the first of its blocks is. Pages of graphs stay, since nothing tells when those are.
PageList Pager::coldest(const Mover& mover, Pool& pool, size_t bytes, const PageList& spared) const {
  std::map<PageAt, uint32_t> next_uses;
  for (BlockAt block : mover.blocks_where([&](BlockAt one) { return one.pool == &pool; })) {
    uint32_t next = block.range->is_awake() ? forecast_.next_use(*block.range, now_) : UINT32_MAX;
    for (const PageAt& page : mover.pages_of({block}))
      if (is_on_card(page)) next_uses[page] = std::min(next_uses.try_emplace(page, next).first->second, next);
  }
  for (const PageList& pages :
       {spared, mover.immovable_pages(), mover.pages_of_graphs([](Heap&) { return true; })})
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
