#include "intercept/symbols.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "driver/driver.hpp"

namespace vrampool::core::watch {
namespace {

Address page_of(Address address) { return address & -static_cast<Address>(getpagesize()); }

class LoadedObject {
 public:
  explicit LoadedObject(const dl_phdr_info& info)
      : base(info.dlpi_addr), segments_(info.dlpi_phdr, info.dlpi_phnum) {}

  const Address base;

  // 0 if it has no such entry.
  size_t entry(int tag) const {
    for (const ElfW(Phdr) & segment : segments_)
      if (segment.p_type == PT_DYNAMIC)
        for (auto* one = reinterpret_cast<const ElfW(Dyn)*>(base + segment.p_vaddr); one->d_tag; ++one)
          if (one->d_tag == tag) return one->d_un.d_val;
    return 0;
  }

  // The loader adds the base to most objects' entries, but not to all.
  template <class T>
  T* table(int tag) const {
    Address address = entry(tag);
    return reinterpret_cast<T*>(address && address < base ? base + address : address);
  }

  std::span<ElfW(Sym)> symbols() const {
    auto* first = table<ElfW(Sym)>(DT_SYMTAB);
    if (auto* hash = table<const uint32_t>(DT_HASH)) return {first, hash[1]};
    auto* hash = table<const uint32_t>(DT_GNU_HASH);
    if (!hash || hash[0] == 0) return {};
    // That table has no count, but its last chain ends at the last symbol.
    const uint32_t* buckets = hash + 4 + hash[2] * sizeof(Address) / sizeof *hash;
    const uint32_t* chains = buckets + hash[0];
    uint32_t last = *std::max_element(buckets, chains);
    if (last < hash[1]) return {};
    while (!(chains[last - hash[1]] & 1)) ++last;
    return {first, last + 1};
  }

  // Those that may name a symbol. The many that only add the base come first, and are left out.
  std::array<std::span<const ElfW(Rela)>, 2> relocations() const {
    std::span data(table<const ElfW(Rela)>(DT_RELA), entry(DT_RELASZ) / sizeof(ElfW(Rela)));
    std::span calls(table<const ElfW(Rela)>(DT_JMPREL), entry(DT_PLTRELSZ) / sizeof(ElfW(Rela)));
    return {data.subspan(std::min(entry(DT_RELACOUNT), data.size())), calls};
  }

  int protection_of(Address address) const {
    int protection = PROT_NONE;
    for (const ElfW(Phdr) & segment : segments_) {
      Address start = base + segment.p_vaddr, end = start + segment.p_memsz;
      if (segment.p_type == PT_GNU_RELRO && address >= page_of(start) && address < page_of(end))
        return PROT_READ;
      if (segment.p_type == PT_LOAD && address >= start && address < end)
        protection = (segment.p_flags & PF_R ? PROT_READ : 0) | (segment.p_flags & PF_W ? PROT_WRITE : 0) |
                     (segment.p_flags & PF_X ? PROT_EXEC : 0);
    }
    return protection;
  }

 private:
  std::span<const ElfW(Phdr)> segments_;
};

class Patches {
 public:
  ~Patches() {
    for (auto [page, protection] : opened_) mprotect(reinterpret_cast<void*>(page), 1, protection);
  }

  void add(const LoadedObject& object, Address* word, Address value) {
    words_.emplace_back(word, value);
    Address page = page_of(reinterpret_cast<Address>(word));
    int protection = object.protection_of(reinterpret_cast<Address>(word));
    if (protection & PROT_WRITE || !opened_.emplace(page, protection).second) return;
    if (mprotect(reinterpret_cast<void*>(page), 1, protection | PROT_WRITE) != 0)
      refuse(std::string("the driver's symbols can't be rewritten: mprotect failed with ") + strerror(errno));
  }

  void apply() {
    for (auto [word, value] : words_) __atomic_store_n(word, value, __ATOMIC_RELEASE);
  }

 private:
  std::vector<std::pair<Address*, Address>> words_;
  std::map<Address, int> opened_;
};

// Runs the action while the loader can neither add nor unmap an object.
void with_loaded_objects(const std::function<void(const std::vector<LoadedObject>&)>& action) {
  std::exception_ptr failure;
  auto locked = [&] {
    try {
      std::vector<LoadedObject> objects;
      auto list = [](dl_phdr_info* info, size_t, void* all) {
        return static_cast<std::vector<LoadedObject>*>(all)->emplace_back(*info), 0;
      };
      dl_iterate_phdr(list, &objects);
      action(objects);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  };
  dl_iterate_phdr(
      [](dl_phdr_info*, size_t, void* run) { return (*static_cast<decltype(locked)*>(run))(), 1; }, &locked);
  if (failure) std::rethrow_exception(failure);
}

void redirect_bound(const LoadedObject& object, const std::map<Address, Address>& moved, Patches& patches) {
  for (auto relocations : object.relocations())
    for (const ElfW(Rela) & relocation : relocations) {
      if (ELF64_R_SYM(relocation.r_info) == 0 || relocation.r_offset % sizeof(Address) != 0) continue;
      auto* word = reinterpret_cast<Address*>(object.base + relocation.r_offset);
      auto* symbol = &object.table<ElfW(Sym)>(DT_SYMTAB)[0] + ELF64_R_SYM(relocation.r_info);
      if (symbol->st_shndx != SHN_UNDEF) continue;
      if (auto found = moved.find(*word); found != moved.end()) patches.add(object, word, found->second);
    }
}

}  // namespace

void redirect_symbols(void* library, const Replace& replace) {
  link_map* map = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, &map) != 0) refuse("the loader does not say where the driver lies");
  with_loaded_objects([&](const std::vector<LoadedObject>& objects) {
    auto driver = std::ranges::find(objects, map->l_addr, &LoadedObject::base);
    if (driver == objects.end() || !driver->entry(DT_SYMTAB) || !driver->entry(DT_STRTAB))
      refuse("the driver's layout is unknown: it has no table of symbols");
    Patches patches;
    std::map<Address, Address> moved;
    const char* names = driver->table<const char>(DT_STRTAB);
    for (ElfW(Sym) & symbol : driver->symbols()) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_shndx == SHN_UNDEF) continue;
      Address own = driver->base + symbol.st_value;
      auto other = reinterpret_cast<Address>(replace(names + symbol.st_name, reinterpret_cast<void*>(own)));
      if (other == own) continue;
      patches.add(*driver, &symbol.st_value, other - driver->base);
      moved[own] = other;
    }
    if (moved.empty()) refuse("the driver's layout is unknown: it exports none of the usual functions");
    for (const LoadedObject& object : objects)
      if (object.base != driver->base && object.entry(DT_SYMTAB)) redirect_bound(object, moved, patches);
    patches.apply();
  });
}

}  // namespace vrampool::core::watch
