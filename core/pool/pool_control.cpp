// Sizing a pool from outside, and saying what it holds.
#include "pool/pool.hpp"
#include "supply/slab_supply.hpp"

namespace vrampool::core {

size_t Pool::growth_step() const { return setting_.maps_pages ? kPageSize : SlabSupply::kGranule; }

void Pool::reserve(size_t bytes) {
  Lock lock(lock_);
  if (bytes <= limit_ && limit_ >= growth_step()) bytes = std::min(bytes, round_down(limit_, growth_step()));
  if (bytes > ledger_.reserved) {
    DeviceScope scope = enter();
    Recount recount{*this};
    size_t missing = bytes - ledger_.reserved;
    bool is_possible = missing <= room() && (setting_.kind == Kind::managed || bytes <= setting_.capacity);
    if (!is_possible || !supply_->grow(missing, room())) report_shortage(bytes, std::nullopt);
  }
  floor_ = std::max(floor_, bytes);
}

size_t Pool::limit() {
  Lock lock(lock_);
  return limit_;
}

void Pool::set_limit(size_t bytes) {
  Lock lock(lock_);
  auto refuse_because = [&](const std::string& cause) {
    refuse("can't limit " + title() + " to " + format_size(bytes) + ": " + cause);
  };
  if (bytes < ledger_.in_use) refuse_because(format_size(ledger_.in_use) + " is in use. Free some first");
  if (bytes < floor_)
    refuse_because("reserve() keeps " + format_size(floor_) + ". Call free_unused() first to undo that");
  size_t floor = std::min(floor_, round_down(bytes, growth_step()));
  if (ledger_.reserved > bytes) shrink(lock, bytes, floor, true);
  if (ledger_.reserved > bytes)
    refuse_because(format_size(ledger_.reserved) + " stays reserved after trimming, because live blocks" +
                   (floor ? ", graphs or reserve()" : " or graphs") + " hold parts of it. Free some first");
  limit_ = bytes;
  floor_ = std::min(floor_, floor);
}

void Pool::trim(Trim how) {
  Lock lock(lock_);
  if (how == Trim::all) await_dying_graphs(lock);
  shrink(lock, 0, how == Trim::all ? 0 : floor_, how != Trim::to_floor_no_wait);
  if (how == Trim::all) floor_ = 0;
}

void Pool::shrink(Lock& lock, size_t target, size_t floor, bool wait) {
  if (!supply_) return;
  DeviceScope scope = enter();
  Recount recount{*this};
  // cuDNN's autotuner empties the cache again and again: don't stall it when there is nothing to gain.
  bool may_gain = ledger_.reserved > std::max(ledger_.in_use, floor);
  if (may_gain && wait) wait_on_host(&lock, nullptr);
  if (may_gain) settle(space_.clean);
  supply_->shrink(target, floor);
  lanes_.sweep();
  high_water_ = std::min(high_water_, supply_->reserved());
}

void Pool::open_to(int device) {
  Lock lock(lock_);
  if (std::ranges::count(peers_, device)) return;
  peers_.reserve(peers_.size() + 1);
  if (supply_) {
    DeviceScope scope = enter();
    supply_->open_to(device);
  }
  peers_.push_back(device);
}

void Pool::fence_ahead() {
  Lock lock(lock_);
  if (ledger_.reserved == ledger_.in_use) return;
  DeviceScope scope = enter();
  settle(space_.clean);
}

Statistics Pool::statistics() {
  Lock lock(lock_);
  retire_recent();
  if (pending() > 0) {
    DeviceScope scope = enter();
    settle(space_.clean);
  }
  Statistics statistics{ledger_.reserved,    ledger_.in_use,   pending(), ledger_.peak_reserved,
                        ledger_.peak_in_use, counted_.calls(), {}};
  for (size_t owner = 0; owner < setting_.owners.count(); ++owner)
    if (const Usage& usage = ledger_.by_owner[owner]; usage.blocks_ever > 0)
      statistics.by_owner.emplace_back(setting_.owners.name(static_cast<Owner>(owner)), usage.bytes);
  return statistics;
}

std::string Pool::title() const {
  if (setting_.kind == Kind::pinned) return "the pinned pool";
  return std::string(is_device_memory() ? "the pool" : "the managed pool") + " of device " +
         std::to_string(setting_.device);
}

// With no owner, the request came from reserve().
void Pool::report_shortage(size_t size, std::optional<Owner> owner) {
  retire_recent();
  const Owners& owners = setting_.owners;
  std::string text =
      owner ? owners.name(*owner) + " asked " + title() + " for " : "can't reserve, in " + title() + ", ";
  text += format_size(size) + ". The pool holds " + format_size(ledger_.reserved);
  text += limit_ == kNoLimit ? " and has no limit: " : " of its limit of " + format_size(limit_) + ": ";
  for (size_t index = 0; index < owners.count(); ++index)
    if (size_t bytes = ledger_.by_owner[index].bytes)
      text += owners.name(static_cast<Owner>(index)) + " " + format_size(bytes) + ", ";
  text += "unused " + format_size(ledger_.reserved - ledger_.in_use) + ", of which " +
          format_size(pending()) + " is waiting for unfinished work, graphs or other processes. ";

  if (setting_.kind != Kind::pinned) {
    DeviceScope scope = enter();
    auto [free, total] = driver_.memory();
    size_t others = total - free - std::min(total - free, is_device_memory() ? ledger_.reserved : 0);
    text += "The card has " + format_size(free) + " free of " + format_size(total) + "; others hold " +
            format_size(others) + " (contexts, other allocators and processes). ";
  }

  throw Error(VRAMPOOL_OUT_OF_MEMORY, "out of memory: " + text + advice_on_shortage(size, owner));
}

std::string Pool::advice_on_shortage(size_t size, std::optional<Owner> owner) {
  size_t own_limit = owner ? ledger_.by_owner[*owner].limit : kNoLimit;
  if (own_limit != kNoLimit && size > own_limit - std::min(own_limit, ledger_.by_owner[*owner].bytes))
    return setting_.owners.name(*owner) + "'s own limit is " + format_size(own_limit) +
           ": raise it, or free some arrays";
  if (setting_.kind == Kind::managed && limit_ == kNoLimit)
    return "Managed memory stays within the card's free memory unless you set a higher limit";

  std::string text;
  size_t under_limit = limit_ - ledger_.reserved, step = growth_step();
  if (owner && size <= ledger_.reserved - ledger_.in_use - pending())
    text = std::string("The unused memory lies in pieces between live blocks, and ") +
           (setting_.maps_pages ? "only whole pages of 4 MiB can be joined. " : "slabs can't be joined. ");
  else if (size <= under_limit && size > round_down(under_limit, step))
    text = "The pool grows in steps of " + format_size(step) + ", and those would pass the limit. ";
  return text +
         (limit_ == kNoLimit ? "Free some arrays, or ask for less" : "Free some arrays, or raise the limit");
}

}  // namespace vrampool::core
