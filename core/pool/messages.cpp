#include "pool/messages.hpp"

namespace vrampool::core {
namespace {

std::string advice_on(const Shortage& shortage, const PoolSetting& setting, const Budget& budget) {
  const Ledger& ledger = budget.ledger;
  auto [size, owner, pending, step, card, causes] = shortage;
  size_t own_limit = owner ? ledger.by_owner[*owner].limit : kNoLimit;
  if (own_limit != kNoLimit && size > own_limit - std::min(own_limit, ledger.by_owner[*owner].bytes))
    return setting.owners.name(*owner) + "'s own limit is " + format_size(own_limit) +
           ": raise it, or free some arrays";
  if (setting.kind == Kind::managed && budget.limit == kNoLimit)
    return "Managed memory stays within the card's free memory unless you set a higher limit";

  std::string text;
  size_t under_limit = budget.limit - ledger.on_card();
  if (owner && size <= ledger.reserved - ledger.in_use - pending)
    text = std::string("The unused memory lies in pieces between live blocks, and ") +
           (setting.maps_pages ? "only whole pages, of 4 MiB or more, can be joined. "
                               : "slabs can't be joined. ");
  else if (size <= under_limit && size > round_down(under_limit, step))
    text = "The pool grows in steps of " + format_size(step) + ", and those would pass the limit. ";
  if (setting.kind == Kind::pinned && budget.limit != kNoLimit)
    return text +
           "Free some arrays, or raise the limit with VRAMPOOL_PINNED_LIMIT. Its default is half of the "
           "host's memory";
  if (owner && setting.maps_pages)
    text += budget.overflow_limit > 0
                ? "Its overflow into host memory is at most " + format_size(budget.overflow_limit) + ". "
                : "With overflow, it could go on more slowly in host memory. ";
  return text + (budget.limit == kNoLimit ? "Free some arrays, or ask for less"
                                          : "Free some arrays, or raise the limit");
}

}  // namespace

std::string title_of(const PoolSetting& setting) {
  if (setting.kind == Kind::pinned) return "the pinned pool";
  return std::string(setting.is_device_memory() ? "the pool" : "the managed pool") + " of device " +
         std::to_string(setting.device);
}

std::string describe(const Shortage& shortage, const PoolSetting& setting, const Budget& budget) {
  const Owners& owners = setting.owners;
  const Ledger& ledger = budget.ledger;
  std::string text = "out of memory: ";
  text += shortage.owner ? owners.name(*shortage.owner) + " asked " + title_of(setting) + " for "
                         : "can't reserve, in " + title_of(setting) + ", ";
  text += format_size(shortage.size) + ". The pool holds " + format_size(ledger.reserved);
  text += budget.limit == kNoLimit ? " and has no limit: "
                                   : " of its limit of " + format_size(budget.limit) + ": ";
  for (size_t index = 0; index < owners.count(); ++index)
    if (size_t bytes = ledger.by_owner[index].bytes)
      text += owners.name(static_cast<Owner>(index)) + " " + format_size(bytes) + ", ";
  text += "unused " + format_size(ledger.reserved - ledger.in_use) + ", of which " +
          format_size(shortage.pending) + " is waiting for unfinished work, graphs or other processes. ";
  if (ledger.overflow > 0) text += format_size(ledger.overflow) + " of it all is overflow, in host memory. ";

  if (shortage.card) {
    size_t free = shortage.card->free, total = shortage.card->total;
    size_t others = total - free - std::min(total - free, setting.is_device_memory() ? ledger.on_card() : 0);
    text += "The card has " + format_size(free) + " free of " + format_size(total) + "; others hold " +
            format_size(others) + " (contexts, other allocators and processes). ";
  }
  return text + shortage.causes + advice_on(shortage, setting, budget);
}

std::string describe_no_room_to_return(size_t bytes, DeviceMemory card, const PoolSetting& setting,
                                       const Budget& budget) {
  std::string text = "out of memory: " + format_size(bytes) + " can't come back to " + title_of(setting) +
                     ", and stays asleep. The pool holds " + format_size(budget.ledger.on_card());
  if (budget.limit != kNoLimit) text += " of its limit of " + format_size(budget.limit);
  return text + ", and the card has " + format_size(card.free) + " free of " + format_size(card.total) +
         ". Free some memory, or put something else to sleep, and try again";
}

}  // namespace vrampool::core
