#include "mover/policies/chooser.hpp"

namespace vrampool::core {
namespace {

// What comes early takes room, so more has to move in each round.
constexpr size_t kWindowsPerCard = 16;
// A ranking holds for a launch for so many blocks, which makes its cost to each the same however many there
// are.
constexpr size_t kBlocksPerLaunch = 16;

}  // namespace

uint32_t Chooser::note_launch(Mover& mover, const Blocks& blocks, uintptr_t kernel) {
  uint32_t now = mover.note_launch(), resumed = now;
  now_ += now - static_cast<uint32_t>(now_);
  for (Pool* pool : mover.pools())
    cards_[pool->setting().device].use.note(now_, mover.budget_of(*pool).ledger.in_use);
  size_t most = 0;
  for (BlockAt block : blocks) {
    if (size_t bytes = mover.bytes_off_card(block); bytes > most)
      most = bytes, resumed = block.range->used_at;
    forecast_.note_use(*block.range, kernel, now);
  }
  return resumed;
}

// A fetch pays if the block can stay until its next use, or if this one visit costs more than a round trip.
size_t Chooser::worth_fetching(const Mover& mover, BlockAt block, double passes) {
  std::optional<uint32_t> gap = forecast_.gap_of(*block.range);
  if (!gap || passes >= kPassesOfRoundTrip) return SIZE_MAX;

  // What is to come is taken to be like what has been.
  const Ledger& ledger = mover.budget_of(*block.pool).ledger;
  Card& card = cards_[block.pool->setting().device];
  size_t peak = std::max(ledger.in_use, card.use.most_since(now_ - std::min<uint64_t>(now_, *gap)));
  size_t room =
      ledger.reserved + mover.room_on_card(*block.pool) + needed_after(mover, *block.pool, *gap + *gap / 4);
  size_t lasting = room - std::min(room, peak + card.scraps);
  if (lasting >= mover.bytes_off_card(block)) return SIZE_MAX;
  block.range->is_left_off_card = true;
  window_ = 0;
  return lasting > ledger.on_card() / kWindowsPerCard ? lasting : 0;
}

// The window grows for as long as a sweep goes on.
auto Chooser::to_fetch_ahead(const Mover& mover, Pool& pool, size_t needed, uint32_t resumed) -> Ahead {
  const Ledger& ledger = mover.budget_of(pool).ledger;
  uint32_t now = mover.launches();
  window_ = forecast_.note_fetch(resumed, now)
                ? std::min(2 * window_ + needed, ledger.on_card() / kWindowsPerCard)
                : window_ / 4;
  Card& card = cards_[pool.setting().device];
  card.needs_hold_until = 0;
  uint64_t last_fetch = std::exchange(fetched_at_, now_);
  if (window_ <= needed) return {};

  auto how_far = [&](BlockAt block) { return forecast_.swept_in(*block.range, now).value_or(UINT32_MAX); };
  Blocks away = mover.large_blocks(pool);
  std::erase_if(away, [&](BlockAt block) {
    const Range& range = *block.range;
    return range.state != Range::State::live || !range.is_awake() || range.used_at == now ||
           range.is_left_off_card || how_far(block) >= (now - resumed) / 2 ||
           mover.bytes_off_card(block) == 0;
  });
  std::ranges::sort(away, {}, how_far);
  // The room that new blocks are about to need is no room. Else a fetch and a new block would take turns at
  // it, and the bus would run one way at a time. A backward pass frees its own, but begins near its peak.
  bool is_backward = forecast_.sweeps_backward();
  size_t lately = std::max(card.use.most_since(last_fetch), ledger.in_use) - ledger.in_use;
  Ahead ahead{.kept_unused = is_backward ? 0 : card.scraps + lately};
  size_t bytes = needed,
         free = mover.room_on_card(pool) + ledger.unused() - std::min(ledger.unused(), ahead.kept_unused);
  for (BlockAt block : away) {
    bytes += mover.bytes_off_card(block);
    size_t room = is_backward ? free / 2 : free + needed_after(mover, pool, 2 * how_far(block));
    if (bytes > std::min(window_, room)) break;
    ahead.blocks.push_back(block);
  }
  return ahead;
}

PageList Chooser::to_evict(const Mover& mover, Pool& pool, size_t bytes, const PageList& spared) {
  // The driver takes as long over a page as the bus does over so many bytes, so small ones are dear.
  constexpr double kBytesPerPage = 12 * kMiB;
  std::vector<Ranked> pages = rank(mover, pool);
  std::ranges::stable_sort(pages, std::greater(), [](const Ranked& one) {
    return static_cast<double>(one.next_use) / (1 + kBytesPerPage / static_cast<double>(one.page.span.size));
  });
  PageList chosen;
  size_t host_room = mover.budget_of(pool).host_room(), found = 0;
  for (const auto& [page, next_use] : pages)
    if (found < bytes && found + page.span.size <= host_room && !std::ranges::binary_search(spared, page))
      found += chosen.emplace_back(page).span.size;
  std::ranges::sort(chosen);
  cards_[pool.setting().device].needs_hold_until = 0;
  return chosen;
}

// A page is needed when the first of its blocks is. Pages of graphs stay, since nothing tells when those are.
auto Chooser::rank(const Mover& mover, Pool& pool) -> std::vector<Ranked> {
  constexpr uint64_t kUnused = UINT64_MAX;
  Card& card = cards_[pool.setting().device];
  if (now_ >= card.small_needs_hold_until) rank_small_blocks(mover, pool, card);
  std::vector<Ranked> pages;
  PageList staying = either(mover.immovable_pages(), mover.pages_of_graphs([](RegionId) { return true; }));
  for (const PageAt& page : without(mover.pages_on_card(pool), staying)) {
    auto small = card.small_needs.find(page.span.start);
    pages.push_back(
        {page, small == card.small_needs.end() ? kUnused : small->second - std::min(small->second, now_)});
  }
  Blocks blocks = mover.large_blocks(pool);
  for (BlockAt block : blocks) {
    const Range& range = *block.range;
    uint64_t next = next_use(mover, range);
    for_each_part(range, [&](Span part) {
      auto one = std::ranges::upper_bound(pages, part.start, {},
                                          [](const Ranked& any) { return any.page.span.end(); });
      for (; one != pages.end() && one->page.span.start < part.end(); ++one)
        one->next_use = std::min(one->next_use, next);
    });
  }
  // A smallest page may have been given small blocks since those were ranked. It goes last.
  for (Ranked& one : pages)
    if (one.next_use == kUnused && one.page.span.size == kPageSize) one.next_use = 0;
  std::erase_if(pages, [](const Ranked& one) { return one.next_use == kUnused; });

  card.needs.clear();
  for (const auto& [page, next] : pages) card.needs.emplace_back(now_ + next, page.span.size);
  card.needs_hold_until = now_ + 1 + blocks.size() / kBlocksPerLaunch;
  return pages;
}

void Chooser::rank_small_blocks(const Mover& mover, Pool& pool, Card& card) {
  Blocks blocks =
      mover.blocks_where([&](BlockAt one) { return one.pool == &pool && one.range->size <= kLargestSmall; });
  card.small_needs.clear();
  for (BlockAt block : blocks) {
    uint64_t need = now_ + next_use(mover, *block.range);
    uint64_t& first =
        card.small_needs.try_emplace(round_down(block.range->start, kPageSize), need).first->second;
    first = std::min(first, need);
  }
  card.small_needs_hold_until = now_ + 1 + blocks.size() / kBlocksPerLaunch;
}

uint64_t Chooser::next_use(const Mover& mover, const Range& block) const {
  return block.is_awake() ? forecast_.next_use(block, mover.launches()) : UINT64_MAX / 2;
}

// The bytes on the card that will not be needed within so many launches.
size_t Chooser::needed_after(const Mover& mover, Pool& pool, uint64_t launches) {
  Card& card = cards_[pool.setting().device];
  if (now_ >= card.needs_hold_until) rank(mover, pool);
  size_t bytes = 0;
  for (auto [at, size] : card.needs) bytes += at > now_ + launches ? size : 0;
  return bytes;
}

}  // namespace vrampool::core
