// The waiting of a process that is short: who goes first, and whether it is worth it.
#include "neighbours/card_appeal.hpp"
#include "process/process.hpp"

namespace vrampool::core {

using namespace std::chrono_literals;

namespace {

// A neighbour that works on for longer may never be idle.
constexpr Clock::duration kLongWork = 10s;
std::atomic<Clock::time_point> gave_up_at;

}  // namespace

// What the neighbours would give in all, if they were idle for long enough.
size_t CardAppeal::promised() const {
  size_t bytes = 0;
  for (const auto& [call, holding] : neighbours_) {
    if (has_refused(call)) continue;
    bool would_sleep = call.status.takes_turns() && !call.status.is_asleep;
    bool works_on = would_sleep && !call.status.waits_since && patient_until_ &&
                    Clock::now() - Milliseconds(call.status.idle_ms) > *patient_until_;
    bytes +=
        works_on ? holding.spare : (would_sleep ? holding.reserved : holding.spare) + holding.by_deep_sleep;
  }
  return bytes;
}

// From plain sleeps, in less time than it would take to send contexts away and back.
bool CardAppeal::comes_soon(size_t bytes) const {
  constexpr Milliseconds kSoon = 2s;
  size_t coming = 0;
  for (const auto& [call, holding] : neighbours_)
    if (!has_refused(call) && !call.status.is_asleep &&
        call.status.sleeps_after_ms <= uint64_t{kSoon.count()})
      coming += holding.reserved;
  return coming >= bytes && Clock::now() - first_in_queue_at_ < 2 * kSoon;
}

// It passes those that came earlier only if it takes nothing that they count on.
bool CardAppeal::is_behind_others(size_t bytes, size_t free) const {
  uint64_t own = Place::since() ? Place::since() : UINT64_MAX;
  size_t wanted_ahead = 0;
  for (const auto& [call, holding] : neighbours_) {
    uint64_t since = call.status.waits_since;
    // Room is not kept idle for ever, unless a request would fail for good without it.
    bool lets_pass = bytes <= free && (takes_turns_ || call.status.is_asleep) &&
                     Clock::now().time_since_epoch() - Clock::duration(since) > kLongWork;
    if (since && since < own && (holding.wanted <= free || (holding.has_hope && !lets_pass)))
      wanted_ahead += holding.wanted;
  }
  return wanted_ahead > 0 && (bytes > free || bytes + wanted_ahead > free + promised());
}

Outlook CardAppeal::look_ahead(size_t bytes, bool has_tried) try {
  // A neighbour that is waking has taken room that it does not show yet.
  constexpr Clock::duration kUnsettled = 500ms;
  if (!place_) place_.emplace(device_), place_->want.has_hope = true;
  place_->want.bytes = bytes;
  rounds_ = 0, dearest_ = Favour::sleep;
  std::erase_if(unwilling_, [](const auto& refusal) { return refusal.second.until <= Clock::now(); });
  // Neighbours take and give while they are asked.
  size_t free_before = free_bytes();
  look();
  size_t free = free_bytes(), in_sight = std::max(free, free_before) + promised();
  bool is_behind = is_behind_others(bytes, free);
  for (const auto& [call, holding] : neighbours_)
    if (is_behind && call.status.takes_turns() && call.status.is_asleep) in_sight += holding.wanted;
  if (in_sight >= bytes && in_sight > std::max(free, free_before)) hopeful_at_ = Clock::now();
  place_->want.has_hope = !has_tried || in_sight >= bytes || Clock::now() - hopeful_at_ < kUnsettled;
  if (is_behind) return first_in_queue_at_ = Clock::now(), Outlook::behind_others;
  if (free >= bytes || !choose_for(bytes - free).empty()) return Outlook::now;
  return place_->want.has_hope ? Outlook::later : Outlook::none;
} catch (const std::exception&) {
  return Outlook::none;  // such as an unsafe folder, or too many open files
}

bool CardAppeal::wait_for_room(size_t bytes) {
  end_turn();
  // It has just failed though the room is there. That is a race, the driver's own needs, or no lack of room.
  if (size_t free = free_bytes(); free >= bytes && ++failures_with_room_ > 2) {
    if (free >= bytes + kSlack && !is_behind_others(bytes, free)) return false;
    if (free < bytes + kSlack) bytes = free + kPageSize;
  }
  bool was_asleep = process.residency.is_asleep();
  if (!wait_) wait_.emplace(Wait::heed_signals_in_work);
  // A program that has not chosen to take turns may have a way round, such as smaller and smaller batches.
  if (!takes_turns_ && !patient_until_)
    patient_until_ =
        Clock::now() + (Clock::now() - gave_up_at.load() < 6 * kLongWork ? kLongWork / 20 : kLongWork);
  auto why = [&] {
    return without_last_stop("waiting for " + format_size(bytes) + " on the card. " + holders());
  };
  for (;;) {
    if (process.residency.is_asleep() && !was_asleep) return true;
    Outlook outlook = look_ahead(bytes, true);
    if (!place_->want.has_hope || outlook == Outlook::none) {
      if (patient_until_ && Clock::now() > *patient_until_) gave_up_at = Clock::now();
      return false;
    }
    if (outlook == Outlook::now) return wait_->nap(), true;
    wait_->nap(why);
  }
}

}  // namespace vrampool::core
