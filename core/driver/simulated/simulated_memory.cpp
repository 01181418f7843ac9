#include "driver/simulated/simulated_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <set>

#include "driver/aligned_addresses.hpp"

namespace vrampool::core {
namespace {

constexpr size_t kGranule = 2 * kMiB;

// On an H100. The card's figure has a page's making and release in it.
double seconds_to_map_and_unmap(size_t size, bool is_on_card) {
  return is_on_card ? 75e-6 : 110e-6 + 10e-3 * static_cast<double>(size) / (1024 * kMiB);
}

void require(bool condition, const char* otherwise) {
  if (!condition)
    throw Error(VRAMPOOL_DRIVER_ERROR, std::string("the simulated device refused ") + otherwise);
}

void require_of_system(bool succeeded, const char* call) {
  if (succeeded) return;
  throw Error(errno == ENOMEM ? VRAMPOOL_OUT_OF_MEMORY : VRAMPOOL_DRIVER_ERROR,
              std::string("the simulated device's ") + call + " failed: " + std::strerror(errno));
}

// Linux allows a process 65,530 by default. At that count even unmapping fails, and so does malloc.
size_t spare_system_mappings() {
  constexpr size_t kMost = 57000;
  std::ifstream maps("/proc/self/maps");
  auto count = static_cast<size_t>(std::count(std::istreambuf_iterator<char>(maps), {}, '\n'));
  return kMost - std::min(kMost, count);
}

}  // namespace

SimulatedMemory::SimulatedMemory(int devices, size_t bytes_each, const std::vector<std::string>& card_files) {
  for (size_t device = 0; device < static_cast<size_t>(devices); ++device)
    cards_.emplace_back(bytes_each, device < card_files.size() ? card_files[device] : "");
  file_ = memfd_create("vrampool", MFD_CLOEXEC);
  require_of_system(file_ >= 0, "memfd_create");
}

SimulatedMemory::~SimulatedMemory() {
  for (auto [start, size] : reservations_) munmap(as_pointer(start), size);
  close(file_);
}

size_t SimulatedMemory::mapped_bytes() const {
  size_t bytes = 0;
  for (const auto& [start, mapping] : mappings_) bytes += mapping.size;
  return bytes;
}

size_t SimulatedMemory::address_bytes() const {
  size_t bytes = 0;
  for (auto [start, size] : reservations_) bytes += size;
  return bytes;
}

Address SimulatedMemory::reserve_addresses(size_t size, size_t alignment) {
  require(size > 0 && size % kGranule == 0, "addresses that are no multiple of 2 MiB");
  Address start = reserve_aligned(size, alignment);
  require_of_system(start != 0, "mmap");
  reservations_[start] = size;
  return start;
}

void SimulatedMemory::free_addresses(Address start, size_t size) {
  auto found = reservations_.find(start);
  require(found != reservations_.end() && found->second == size, "to free addresses that it never gave");
  require(mappings_.lower_bound(start) == mappings_.lower_bound(start + size), "to free mapped addresses");
  munmap(as_pointer(start), size);
  reservations_.erase(found);
}

PageHandle SimulatedMemory::create_page(int device, size_t size, PageTraits traits) {
  require(!machine.share_any(traits, machine.fails_to_create), "to create such a page");
  require(size > 0 && size % kGranule == 0, "a page that is no multiple of 2 MiB");
  PageHandle page = file_size_;
  require_of_system(ftruncate(file_, static_cast<off_t>(page + size)) == 0, "ftruncate");
  if (device != kUncharged && !cards_[device].take(size))
    throw Error(VRAMPOOL_OUT_OF_MEMORY, "the simulated device is out of memory");
  pages_[page] = {size, device, 1, file_, page, traits};
  file_size_ += size;
  return page;
}

void SimulatedMemory::release_page(PageHandle handle) {
  auto found = pages_.find(handle);
  require(found != pages_.end(), "to release an unknown page");
  Page& page = found->second;
  if (--page.references > 0) return;
  fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(handle),
            static_cast<off_t>(page.size));
  if (page.file != file_) close(page.file);
  if (page.device != kUncharged) cards_[page.device].give_back(page.size);
  pages_.erase(found);
}

void SimulatedMemory::map(Address start, size_t size, PageHandle page) {
  auto found = pages_.find(page);
  require(found != pages_.end() && found->second.size == size, "to map anything but a whole page");
  require(start % kGranule == 0 && is_reserved(start, size), "to map outside reserved addresses");
  auto next = mappings_.lower_bound(start + size);
  require(next == mappings_.begin() || std::prev(next)->first + std::prev(next)->second.size <= start,
          "to map over a mapping");
  // Scattered pages take one of the system's mappings each. A real device can run out of page tables too.
  if (found->second.references > 1) {
    if (maps_until_count_ == 0) maps_until_count_ = spare_system_mappings() / 2;
    if (maps_until_count_ == 0)
      throw Error(VRAMPOOL_OUT_OF_MEMORY, "the simulated device is out of mappings");
    --maps_until_count_;
  }
  require_of_system(mmap(as_pointer(start), size, PROT_NONE, MAP_SHARED | MAP_FIXED, found->second.file,
                         static_cast<off_t>(found->second.offset)) != MAP_FAILED,
                    "mmap");
  mappings_.emplace_hint(next, start, Mapping{size, page, 0});
  ++found->second.references;
  call_seconds += seconds_to_map_and_unmap(size, found->second.device != kUncharged);
}

void SimulatedMemory::open(Address start, size_t size, std::span<const int> devices) {
  auto [first, last] = whole_mappings(start, size);
  for (int device : devices)
    for (auto mapping = first; mapping != last; ++mapping) {
      const Page& page = pages_.at(mapping->second.page);
      require(machine.opens_pages && !machine.share_any(page.traits, machine.fails_to_open),
              "to open such a page");
      require(machine.has_peer_access || page.device == device || page.device == kUncharged,
              "to open a page to another device");
    }
  require_of_system(mprotect(as_pointer(start), size, PROT_READ | PROT_WRITE) == 0, "mprotect");
  for (; first != last; ++first)
    for (int device : devices) first->second.open_to |= uint64_t{1} << device;
}

void SimulatedMemory::unmap(Address start, size_t size) {
  auto [first, last] = whole_mappings(start, size);
  require_of_system(mmap(as_pointer(start), size, PROT_NONE, kEmptyMapping | MAP_FIXED, -1, 0) != MAP_FAILED,
                    "mmap");
  for (auto mapping = first; mapping != last; ++mapping) release_page(mapping->second.page);
  mappings_.erase(first, last);
}

int SimulatedMemory::export_page(Address start) const {
  require(mappings_.contains(start), "to export what is not a page");
  const Page& page = pages_.at(mappings_.at(start).page);
  require(page.traits.descriptor || page.device == kUncharged, "to export a page that was not made for it");
  int descriptor = ::open(("/proc/self/fd/" + std::to_string(file_)).c_str(), O_RDWR | O_CLOEXEC);
  require_of_system(descriptor >= 0, "open");
  lseek(descriptor, static_cast<off_t>(mappings_.at(start).page), SEEK_SET);
  return descriptor;
}

PageHandle SimulatedMemory::import_page(int descriptor, size_t size) {
  off_t offset = lseek(descriptor, 0, SEEK_CUR);
  require_of_system(offset >= 0, "lseek");
  PageHandle handle = create_page(kUncharged, size);
  pages_[handle].file = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  pages_[handle].offset = static_cast<size_t>(offset);
  return handle;
}

Address SimulatedMemory::allocate_slab(Kind kind, int device, size_t size, bool aliased) {
  PageHandle page = create_page(kind == Kind::device ? device : kUncharged, size);
  Finally release{[&] { release_page(page); }};
  Address start = map_alone(page, size);
  Span& span = spans_[start] = {size, kind, device, start};
  try {
    if (aliased) span.for_kernels = map_alone(page, size);
  } catch (...) {
    free_slab(start, size);
    throw;
  }
  return start;
}

Address SimulatedMemory::map_alone(PageHandle page, size_t size) {
  Address start = reserve_addresses(size, kGranule);
  try {
    map(start, size, page);
  } catch (...) {
    free_addresses(start, size);
    throw;
  }
  open(start, size, {});
  mappings_.at(start).open_to = ~uint64_t{0};
  return start;
}

void SimulatedMemory::free_slab(Address start, size_t size) {
  require(spans_.contains(start), "to free a slab that it never gave");
  for (Address address : std::set{start, spans_.extract(start).mapped().for_kernels}) {
    unmap(address, size);
    free_addresses(address, size);
  }
}

void SimulatedMemory::lock_pages(Address start, size_t size) {
  auto next = spans_.lower_bound(start + size);
  require(next == spans_.begin() || std::prev(next)->first + std::prev(next)->second.size <= start,
          "to lock pages that are locked already");
  spans_[start] = {size, Kind::pinned, 0, start};
}

void SimulatedMemory::unlock_pages(Address start) {
  require(spans_.erase(start), "to unlock pages that are not locked");
}

PointerInfo SimulatedMemory::info(Address address) const {
  if (auto next = spans_.upper_bound(address); next != spans_.begin())
    if (const auto& [start, span] = *std::prev(next); address - start < span.size)
      return {span.kind, span.device, span.for_kernels + (address - start), start};
  if (auto next = mappings_.upper_bound(address); next != mappings_.begin())
    if (const auto& [start, mapping] = *std::prev(next); address - start < mapping.size)
      return {Kind::device, std::max(pages_.at(mapping.page).device, 0), address, start};
  return {};
}

void SimulatedMemory::detach_from_file() {
  for (const auto& [start, mapping] : mappings_)
    mmap(as_pointer(start), mapping.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
         pages_.at(mapping.page).file, static_cast<off_t>(pages_.at(mapping.page).offset));
}

std::vector<SimulatedMemory::Extent> SimulatedMemory::locate(Address start, size_t size, int device) const {
  std::vector<Extent> extents;
  if (!is_reserved(start, 1)) return extents;
  for (Address end = start + size; start < end;) {
    auto next = mappings_.upper_bound(start);
    require(next != mappings_.begin(), "to touch an unmapped address");
    const auto& [mapped_at, mapping] = *std::prev(next);
    require(start < mapped_at + mapping.size, "to touch an unmapped address");
    require(mapping.open_to >> device & 1, "to touch memory that is not open to the device");
    Address stop = std::min(end, mapped_at + mapping.size);
    extents.push_back({mapping.page + (start - mapped_at), stop - start});
    start = stop;
  }
  return extents;
}

void SimulatedMemory::for_each_touched(Address start, size_t size,
                                       const std::function<void(Address, size_t)>& visit) const {
  if (!is_reserved(start, size)) return visit(start, size);
  for (Address end = start + size, stop; start < end; start = stop) {
    const auto& [mapped_at, mapping] = *std::prev(mappings_.upper_bound(start));
    const Page& page = pages_.at(mapping.page);
    auto offset = static_cast<off_t>(page.offset + (start - mapped_at));
    stop = std::min(end, mapped_at + mapping.size);
    off_t data = page.file == file_ ? lseek(file_, offset, SEEK_DATA) : offset;
    if (data != offset) {
      if (data > 0) stop = std::min(stop, start + static_cast<size_t>(data - offset));
      continue;
    }
    if (page.file == file_)
      stop = std::min(stop, start + static_cast<size_t>(lseek(file_, offset, SEEK_HOLE) - offset));
    visit(start, stop - start);
  }
}

void SimulatedMemory::copy(Address to, Address from, size_t size) const {
  if (to < from + size && from < to + size) return void(std::memmove(as_pointer(to), as_pointer(from), size));
  Address done = from;
  for_each_touched(from, size, [&](Address start, size_t length) {
    fill(to + (done - from), start - done, 0);
    std::memcpy(as_pointer(to + (start - from)), as_pointer(start), length);
    done = start + length;
  });
  fill(to + (done - from), from + size - done, 0);
}

void SimulatedMemory::fill(Address start, size_t size, uint8_t value) const {
  auto set = [&](Address first, size_t length) { std::memset(as_pointer(first), value, length); };
  value ? set(start, size) : for_each_touched(start, size, set);
}

size_t SimulatedMemory::bytes_on_card(Address start, size_t size) const {
  size_t bytes = 0;
  auto next = mappings_.upper_bound(start);
  for (next = next == mappings_.begin() ? next : std::prev(next);
       next != mappings_.end() && next->first < start + size; ++next) {
    Address first = std::max(start, next->first),
            end = std::min(start + size, next->first + next->second.size);
    if (first < end && pages_.at(next->second.page).device != kUncharged) bytes += end - first;
  }
  return bytes;
}

bool SimulatedMemory::is_reserved(Address start, size_t size) const {
  auto next = reservations_.upper_bound(start);
  return next != reservations_.begin() && start + size <= std::prev(next)->first + std::prev(next)->second;
}

auto SimulatedMemory::whole_mappings(Address start, size_t size)
    -> std::pair<Mappings::iterator, Mappings::iterator> {
  auto first = mappings_.find(start), last = first;
  Address reached = start;
  for (; last != mappings_.end() && last->first == reached && reached < start + size; ++last)
    reached += last->second.size;
  require(size > 0 && reached == start + size, "a range that is not made of whole mappings");
  return {first, last};
}

}  // namespace vrampool::core
