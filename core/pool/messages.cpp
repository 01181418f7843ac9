#include "pool/messages.hpp"

namespace vrampool::core {
namespace {

std::string advice_on(const Shortage& shortage, const PoolSetting& setting, const Budget& budget) {
  const Ledger& ledger = budget.ledger;
  auto [size, owner, pending, step, card] = shortage;
  size_t own_limit = owner ? ledger.by_owner[*owner].limit : kNoLimit;
  if (own_limit != kNoLimit && size > own_limit - std::min(own_limit, ledger.by_owner[*owner].bytes))
    return setting.owners.name(*owner) + "'s own limit is " + format_size(own_limit) +
           ": raise it, or free some arrays";
  if (setting.kind == Kind::managed && budget.limit == kNoLimit)
    return "Managed memory stays within the card's free memory unless you set a higher limit";

  std::string text;
  size_t under_limit = budget.limit - ledger.reserved;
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

  if (shortage.card) {
    size_t free = shortage.card->free, total = shortage.card->total;
    size_t others = total - free - std::min(total - free, setting.is_device_memory() ? ledger.reserved : 0);
    text += "The card has " + format_size(free) + " free of " + format_size(total) + "; others hold " +
            format_size(others) + " (contexts, other allocators and processes). ";
  }
  return text + advice_on(shortage, setting, budget);
}

}  // namespace vrampool::core
