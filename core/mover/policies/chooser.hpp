// The pager's three choices: what is better used where it lies, what to fetch ahead, and what to evict.
#pragma once

#include <unordered_map>

#include "mover/mover.hpp"
#include "mover/policies/forecast.hpp"
#include "mover/policies/recent_use.hpp"

namespace vrampool::core {

// Under the pools' locks.
class Chooser {
 public:
  // Returns when the largest of its blocks off the card was last used before.
  uint32_t note_launch(Mover& mover, const Blocks& blocks, uintptr_t kernel);

  // Two copies, and the mapping that does not hide behind them.
  static constexpr double kPassesOfRoundTrip = 2.4;
  // How many bytes are worth fetching, of a block of the latest launch whose visit would take as long off the
  // card as `passes` copies of it. SIZE_MAX for all.
  size_t worth_fetching(const Mover& mover, BlockAt block, double passes);
  struct Ahead {
    Blocks blocks{};
    size_t kept_unused = 0;  // for the blocks that the program is about to make
  };
  // To come with `needed` bytes, whose last use was at `resumed`.
  Ahead to_fetch_ahead(const Mover& mover, Pool& pool, size_t needed, uint32_t resumed);
  // About so many bytes, as far as the overflow allows.
  PageList to_evict(const Mover& mover, Pool& pool, size_t bytes, const PageList& spared);
  // No page of the pool is unused, and it needs room.
  void note_full(const Mover& mover, Pool& pool) {
    cards_[pool.setting().device].scraps = mover.budget_of(pool).ledger.unused();
  }

 private:
  struct Ranked {
    PageAt page;
    uint64_t next_use;
  };
  struct Card {
    RecentUse use;
    size_t scraps = 0;  // what was unused when it was last full
    // The pages of the card as they were last ranked: when each will be needed, and its size.
    std::vector<std::pair<uint64_t, size_t>> needs;
    uint64_t needs_hold_until = 0;
    // The same for the pages of small blocks, by their start. There may be so many of those that they are
    // ranked seldom.
    std::unordered_map<Address, uint64_t> small_needs;
    uint64_t small_needs_hold_until = 0;
  };

  std::vector<Ranked> rank(const Mover& mover, Pool& pool);
  void rank_small_blocks(const Mover& mover, Pool& pool, Card& card);
  uint64_t next_use(const Mover& mover, const Range& block) const;
  size_t needed_after(const Mover& mover, Pool& pool, uint64_t launches);

  Forecast forecast_;
  std::map<int, Card> cards_;
  uint64_t now_ = 0;  // as the pools count launches, but it never wraps
  uint64_t fetched_at_ = 0;
  size_t window_ = 0;  // the bytes that one fetch may bring
};

}  // namespace vrampool::core
