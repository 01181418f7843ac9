#include "intercept/patching/detours.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <set>

#include "base/sizes.hpp"

namespace vrampool::core::watch {
namespace {

// An ARM instruction names a slot only to within this, and the next one adds the rest.
constexpr Address kArmPage = 4096;

template <class Word>
Word read(Address address) {
  Word word;
  std::memcpy(&word, reinterpret_cast<const void*>(address), sizeof word);
  return word;
}

// Where an entry seems to name a slot: in the four bytes at `operand`.
struct Dispatch {
  Address operand, slot;
};

#if defined(__aarch64__)

// adrp xN, page ... ldr xM, [xN, offset]
std::vector<Dispatch> possible_dispatches(const Function& entry) {
  std::vector<Dispatch> found;
  std::map<uint32_t, Dispatch> by_register;
  for (Address at = entry.start; at < entry.start + entry.size; at += 4) {
    auto word = read<uint32_t>(at);
    if ((word & 0x9F000000) == 0x90000000) {
      auto pages = static_cast<int32_t>((word & 0xFFFFE0) << 8 | (word >> 29 & 3) << 11) >> 11;
      by_register[word & 31] = {at, round_down(at, kArmPage) + static_cast<Address>(pages) * kArmPage};
    } else if ((word & 0xFFC00000) == 0xF9400000) {
      if (auto page = by_register.extract(word >> 5 & 31))
        found.push_back({page.mapped().operand, page.mapped().slot + (word >> 10 & 0xFFF) * 8});
    }
  }
  return found;
}

uint32_t operand_for(Dispatch dispatch, Address slot) {
  auto pages = static_cast<uint32_t>(slot / kArmPage - dispatch.operand / kArmPage);
  return (read<uint32_t>(dispatch.operand) & 0x9F00001F) | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5;
}

#else

// call *slot(%rip), or jmp
std::vector<Dispatch> possible_dispatches(const Function& entry) {
  std::vector<Dispatch> found;
  for (Address at = entry.start; at + 6 <= entry.start + entry.size; ++at)
    if (auto opcode = read<uint16_t>(at); opcode == 0x15FF || opcode == 0x25FF)
      found.push_back({at + 2, at + 6 + static_cast<Address>(read<int32_t>(at + 2))});
  return found;
}

uint32_t operand_for(Dispatch dispatch, Address slot) {
  return static_cast<uint32_t>(slot - (dispatch.operand + 4));
}

#endif

std::vector<Dispatch> dispatches_of(const LoadedObject& driver, const Function& entry) {
  std::vector<Dispatch> found = possible_dispatches(entry);
  std::erase_if(found, [&](Dispatch one) {
    if (one.slot % sizeof(Address) != 0 || !(driver.protection_of(one.slot) & PROT_WRITE)) return true;
    auto target = read<Address>(one.slot);
    auto object = driver.protection_of(target) ? driver : LoadedObject::holding(target);
    return !object || !(object->protection_of(target) & PROT_EXEC);
  });
  return found;
}

Dispatch dispatch_of(const LoadedObject& driver, const Function& entry) {
  std::vector<Dispatch> found = dispatches_of(driver, entry);
  if (found.size() != 1)
    refuse("the driver's layout is unknown: " + std::string(entry.name) + " does not call through one slot");
  return found[0];
}

// Ours must lie within the instruction's reach, where there may be no free address. But the loader has no
// more use for the addends of the driver's relocations, of which each of its slots has one.
Address spare_slot(const LoadedObject& driver, Address its_own, const std::map<Address, void*>& taken) {
  std::span relocations = driver.relative_relocations();
  auto first = reinterpret_cast<Address>(relocations.data());
  for (Address offset = (its_own - first) % kArmPage; offset < relocations.size_bytes(); offset += kArmPage)
    if (offset % sizeof(ElfW(Rela)) == offsetof(ElfW(Rela), r_addend) && !taken.contains(first + offset))
      return first + offset;
  refuse("the driver's layout is unknown: it has too few relocations");
}

// A thread could run an instruction that is half written. So a copy of the pages takes their place.
template <class Word>
void rewrite(const LoadedObject& driver, const std::map<Address, Word>& words) {
  auto page = static_cast<size_t>(getpagesize());
  Address start = round_down(words.begin()->first, page);
  size_t size = round_up(words.rbegin()->first + sizeof(Word), page) - start;
  auto fail = [](const char* call, int cause) {
    refuse(std::string("the driver's entries can't be rewritten: ") + call + " failed with " +
           strerror(cause));
  };
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) fail("mmap", errno);
  auto* copy = static_cast<char*>(std::memcpy(mapped, reinterpret_cast<void*>(start), size));
  for (auto [address, word] : words) std::memcpy(copy + (address - start), &word, sizeof word);
  __builtin___clear_cache(copy, copy + size);
  bool is_protected = mprotect(copy, size, driver.protection_of(words.begin()->first)) == 0;
  if (is_protected && mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != MAP_FAILED) return;
  int cause = errno;
  munmap(copy, size);
  fail(is_protected ? "mremap" : "mprotect", cause);
}

auto& placed_slots = *new std::map<Address, void*>;
auto& placed_entries = *new std::set<Address>;

}  // namespace

void make_detours(const LoadedObject& driver, std::span<const Detour> detours) {
  std::map<Address, void*> slots = placed_slots;
  std::map<Address, uint32_t> operands;
  for (const Detour& detour : detours) {
    Dispatch dispatch = dispatch_of(driver, detour.entry);
    Address slot = spare_slot(driver, dispatch.slot, slots);
    slots[slot] = detour.hook_for(reinterpret_cast<void* const*>(dispatch.slot));
    operands[dispatch.operand] = operand_for(dispatch, slot);
  }
  rewrite(driver, slots);
  rewrite(driver, operands);
  placed_slots = std::move(slots);
  for (const Detour& detour : detours) placed_entries.insert(detour.entry.start);
}

bool is_open_to_detour(const LoadedObject& driver, const Function& entry) {
  return !placed_entries.contains(entry.start) && dispatches_of(driver, entry).size() == 1;
}

}  // namespace vrampool::core::watch
