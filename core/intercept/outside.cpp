// Counts the memory that the pool never serves: managed and pinned allocations, and others' own pages.
#include "driver/cuda/checkpoints.hpp"
#include "intercept/books.hpp"
#include "intercept/room.hpp"

namespace vrampool::core::watch {
namespace {

CUresult count(Call& call, Kind kind, const Address* start, size_t size) {
  CUresult result = pass_on_with_room(call, kind, current_device(), kind == Kind::pinned ? size : 0);
  if (result == CUDA_SUCCESS && start && *start)
    books.add({*start, size, kind, current_device(), &asker_of(call), current_context()});
  return result;
}

CUresult allocate_managed(Call& call, Address* start, size_t size, unsigned) {
  return count(call, Kind::managed, start, size);
}

CUresult allocate_on_host(Call& call, Address* start, size_t size, unsigned) {
  return count(call, Kind::pinned, start, size);
}

CUresult free_on_host(Call& call, Address start) {
  std::optional<Allocation> found = books.pooled_at(start) ? std::nullopt : books.take(start);
  CUresult result = call.pass_on();
  if (found && result != CUDA_SUCCESS) books.add(*found);
  return result;
}

// It counts until its last handle is released and its last mapping is gone.
struct Page {
  explicit Page(const Allocation& its_memory) : memory(its_memory) { books.count(memory, 1); }
  ~Page() { books.count(memory, -1); }
  const Allocation memory;
};

std::mutex pages_mutex;
auto& handles = *new std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Page>>;
auto& mappings = *new std::map<Address, std::shared_ptr<Page>>;

CUresult create_page(Call& call, CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long) {
  if (!properties || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    Checkpoints::rule_out("a library has made pages in host memory, which the driver can't restore");
    return call.pass_on();
  }
  int device = properties->location.id;
  CUresult result = pass_on_with_room(call, Kind::device, device, size);
  if (result != CUDA_SUCCESS) return result;
  auto page = std::make_shared<Page>(Allocation{0, size, Kind::device, device, &asker_of(call), nullptr});
  std::lock_guard lock(pages_mutex);
  handles.emplace(*handle, page);
  return result;
}

// The books change first, since another thread may then get the same handle or address.
CUresult release_page(Call& call, CUmemGenericAllocationHandle handle) {
  (void(std::lock_guard(pages_mutex)), handles.extract(handle));
  return call.pass_on();
}

CUresult map(Call& call, Address start, size_t, size_t, CUmemGenericAllocationHandle handle,
             unsigned long long) {
  CUresult result = call.pass_on();
  std::lock_guard lock(pages_mutex);
  if (auto found = handles.find(handle); result == CUDA_SUCCESS && found != handles.end())
    mappings[start] = found->second;
  return result;
}

CUresult unmap(Call& call, Address start, size_t size) {
  std::map<Address, std::shared_ptr<Page>> taken;
  std::unique_lock lock(pages_mutex);
  for (auto next = mappings.lower_bound(start); next != mappings.end() && next->first - start < size;)
    taken.insert(mappings.extract(next++));
  lock.unlock();
  CUresult result = call.pass_on();
  if (result != CUDA_SUCCESS) lock.lock(), mappings.merge(taken);
  return result;
}

}  // namespace

void note_retained_page(CUmemGenericAllocationHandle handle, Address inside) {
  std::lock_guard lock(pages_mutex);
  auto next = mappings.upper_bound(inside);
  if (next == mappings.begin()) return;
  if (auto& [start, page] = *std::prev(next); inside - start < page->memory.size)
    handles.emplace(handle, page);
}

Hooks outside_hooks() {
  return {{"cuMemAllocManaged", to<allocate_managed>},
          {"cuMemHostAlloc", to<allocate_on_host>},
          {"cuMemAllocHost_v2", to<allocate_on_host>},
          {"cuMemFreeHost", to<free_on_host>},
          {"cuMemCreate", to<create_page>},
          {"cuMemRelease", to<release_page>},
          {"cuMemMap", to<map>},
          {"cuMemUnmap", to<unmap>}};
}

}  // namespace vrampool::core::watch
