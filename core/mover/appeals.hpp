// A wake's appeals to its neighbours, one for each card.
#pragma once

#include <unistd.h>

#include <ranges>

#include "mover/residency.hpp"

namespace vrampool::core {

class Appeals {
 public:
  using Need = std::function<size_t(Pool&)>;

  Appeals() = default;
  Appeals(const Residency& residency, const std::function<bool(Pool&)>& is_concerned) {
    residency.for_each_pool([&](Pool& pool) {
      if (std::unique_ptr<Appeal> appeal = is_concerned(pool) ? pool.appeal() : nullptr)
        appeals_[&pool] = std::move(appeal);
    });
  }

  bool empty() const { return appeals_.empty(); }
  Appeal* of(Pool& pool) const { return appeals_.contains(&pool) ? appeals_.at(&pool).get() : nullptr; }

  // The worst of any card. `has_tried`: or else it may well fit.
  Outlook outlook(const Need& need, bool has_tried = true) {
    Outlook worst = Outlook::now;
    std::map<Appeal*, Outlook> by_card;
    for (auto& [pool, appeal] : appeals_)
      if (size_t bytes = need(*pool))
        worst = std::min(worst, by_card[appeal.get()] = appeal->look_ahead(bytes, has_tried));
    // The room on one card is no use while another will have none.
    if (std::ranges::count(std::views::values(by_card), Outlook::none) > 0)
      for (auto [appeal, outlook] : by_card) outlook == Outlook::none ? void() : appeal->stand_aside();
    return worst;
  }
  // Else two processes that wake together could each take half of the room, and both fail.
  void take_turns() {
    for (auto& [pool, appeal] : appeals_) appeal->take_turn();
  }
  void end_turns() {
    for (auto& [pool, appeal] : appeals_) appeal->end_turn();
  }
  bool make_room(const Need& need) {
    bool is_worth_a_try = false;
    for (auto& [pool, appeal] : appeals_) is_worth_a_try |= appeal->make_room(need(*pool), Favour::sleep);
    return end_turns(), is_worth_a_try;
  }

  // With what joins it to a sentence.
  std::string holders() const {
    std::string text;
    for (const auto& [pool, appeal] : appeals_) text += appeal->holders();
    return text.empty() ? text : ". " + without_last_stop(text);
  }

 private:
  std::map<Pool*, std::unique_ptr<Appeal>> appeals_;
};

inline std::string waiting_to_wake(const Appeals& appeals) {
  return "waiting for room to wake" + appeals.holders();
}

inline std::string until_resumed() {
  return "waiting for `vrampool resume`, since process " + std::to_string(getpid()) + " is paused";
}

}  // namespace vrampool::core
