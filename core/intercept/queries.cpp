// What the driver says of free memory and of addresses, corrected for the pool.
#include <cstring>

#include "intercept/blocks.hpp"
#include "intercept/books.hpp"
#include "sharing/loan.hpp"

namespace vrampool::core::watch {
namespace {

CUresult get_info(Call& call, size_t* free, size_t* total) {
  CUresult result = call.pass_on();
  if (result != CUDA_SUCCESS || !may_use_pools()) return result;
  int device = current_device();
  Pool& pool = process.pool(Kind::device, device);
  size_t limit = pool.limit();
  auto [reserved, unused] =
      pool.with_ledger([](const Ledger& ledger) { return std::pair(ledger.on_card(), ledger.unused()); });
  // An adapter's library knows of its cache. These callers gave their memory back, and expect to see it.
  Gauge pooled = books.pooled(device).all;
  size_t whole = std::min(pool.setting().capacity, limit);
  if (free)
    *free = std::min(whole, std::min(*free, limit - std::min(limit, reserved)) +
                                std::min(unused, pooled.peak - pooled.now));
  if (total) *total = std::min(*total, limit);
  return result;
}

CUresult get_pool_attribute(Call& call, CUmemoryPool pool, CUmemPool_attribute which, cuuint64_t* value) {
  CUresult result = call.pass_on();
  bool is_now = which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT || which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
  bool is_peak = which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || which == CU_MEMPOOL_ATTR_USED_MEM_HIGH;
  if (result != CUDA_SUCCESS || !(is_now || is_peak)) return result;
  if (std::optional<int> device = device_with_default(pool)) {
    Gauge own = books.pooled(*device).in_stream_order;
    *value += is_now ? own.now : own.peak;
  }
  return result;
}

CUresult set_pool_attribute(Call& call, CUmemoryPool pool, CUmemPool_attribute which, void*) {
  CUresult result = call.pass_on();
  if (result == CUDA_SUCCESS && which == CU_MEMPOOL_ATTR_USED_MEM_HIGH)
    if (std::optional<int> device = device_with_default(pool)) books.reset_stream_ordered_peak(*device);
  return result;
}

CUresult get_range(Call& call, CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  CUresult result = call.pass_on();
  std::optional<SeenBlock> block = result ? block_off_card(address) : block_holding(address);
  if (!block) return result;
  if (start) *start = block->start;
  if (size) *size = block->size;
  return CUDA_SUCCESS;
}

// Caches of registrations go by it. So no later block at the same address has it, nor this one on other
// pages.
uint64_t id_of(const SeenBlock& block) {
  return block.pool ? block.pool->buffer_id_of(block.start, Loan::fresh_tag()).value() : block.id;
}

void correct(CUpointer_attribute which, void* answer, Address address) {
  if (which == CU_POINTER_ATTRIBUTE_CONTEXT) {
    if (auto allocation = books.pooled_at(address); allocation && allocation->context)
      *static_cast<CUcontext*>(answer) = allocation->context;
    return;
  }
  bool is_of_range =
      which == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR || which == CU_POINTER_ATTRIBUTE_RANGE_SIZE;
  bool is_of_sharing = which == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE ||
                       which == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES;
  if (!is_of_range && !is_of_sharing && which != CU_POINTER_ATTRIBUTE_BUFFER_ID) return;
  std::optional<SeenBlock> block = block_holding(address);
  if (!block) return;
  if (is_of_range)
    *static_cast<size_t*>(answer) = which == CU_POINTER_ATTRIBUTE_RANGE_SIZE ? block->size : block->start;
  else if (which == CU_POINTER_ATTRIBUTE_BUFFER_ID)
    *static_cast<uint64_t*>(answer) = id_of(*block);
  else  // callers pass anything from a bool to 8 bytes, and the driver has cleared as many as it writes
    *static_cast<uint8_t*>(answer) = which == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE && block->pool;
}

// What the driver would say if the block were on the card. False where it must speak for itself.
bool answer_as_on_card(CUpointer_attribute which, void* answer, Address address, const SeenBlock& block) {
  auto give = [&](auto value) { return std::memcpy(answer, &value, sizeof value), true; };
  switch (which) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(unsigned{CU_MEMORYTYPE_DEVICE});
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return give(address);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give(block.pool->setting().device);
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return give(CUcontext{});
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return give(false);
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return give(true);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return true;  // these are corrected for every block
    default:
      return false;
  }
}

CUresult get_attribute(Call& call, void* answer, CUpointer_attribute which, CUdeviceptr address) {
  CUresult result = call.pass_on();
  // Triton asks for each argument's device pointer at each launch, and overflow gives the right one.
  bool is_right = result == CUDA_SUCCESS && which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
  if (auto block = answer && !is_right ? block_off_card(address) : std::nullopt) {
    if (which == CU_POINTER_ATTRIBUTE_HOST_POINTER) return CUDA_ERROR_INVALID_VALUE;
    if (answer_as_on_card(which, answer, address, *block)) result = CUDA_SUCCESS;
  }
  if (result == CUDA_SUCCESS) correct(which, answer, address);
  return result;
}

CUresult get_attributes(Call& call, unsigned count, CUpointer_attribute* which, void** answers,
                        CUdeviceptr address) {
  CUresult result = call.pass_on();
  std::optional<SeenBlock> absent = result ? std::nullopt : block_off_card(address);
  for (unsigned index = 0; result == CUDA_SUCCESS && index < count; ++index) {
    if (absent && which[index] == CU_POINTER_ATTRIBUTE_HOST_POINTER)
      *static_cast<void**>(answers[index]) = nullptr;
    if (absent) answer_as_on_card(which[index], answers[index], address, *absent);
    correct(which[index], answers[index], address);
  }
  return result;
}

// Whoever got a page's handle would take the block's range for the page's, and map other bytes.
CUresult retain_page(Call& call, CUmemGenericAllocationHandle* handle, Address address) {
  if (block_holding(address)) return CUDA_ERROR_INVALID_VALUE;
  CUresult result = call.pass_on();
  if (result == CUDA_SUCCESS) note_retained_page(*handle, address);
  return result;
}

// In the debug mode, an address in a block's guards is in no block.
std::optional<Block> search(Pool& pool, Address address) {
  std::optional<Block> block = pool.block_at(address, Match::inside);
  return block && address - block->start < block->size ? block : std::nullopt;
}

}  // namespace

std::optional<SeenBlock> block_off_card(Address address) {
  std::optional<SeenBlock> found;
  process.any_pool([&](Pool& pool) {
    // Not only while some are: the process may have woken since the driver answered.
    if (auto block = pool.has_been_off_card() && may_use_pools() ? search(pool, address) : std::nullopt)
      found = {block->start, block->size, &pool};
    return found.has_value();
  });
  if (auto own = found ? books.pooled_at(address) : std::nullopt) found->size = own->size;
  return found;
}

std::optional<SeenBlock> block_holding(Address address) {
  if (!process.has_driver() || !may_use_pools()) return std::nullopt;
  if (auto own = books.pooled_at(address)) {
    Pool& pool = process.pool(Kind::device, own->device);
    if (pool.setting().maps_pages || !own->asker->is_chosen || own->asker->is_torch_cache)
      return SeenBlock{own->start, own->size, &pool};
  }
  if (auto opened = opened_block_holding(address)) return opened;
  if (auto absent = block_off_card(address)) return absent;
  // A named library's blocks on slabs keep the driver's answers, which agree with the driver's handles.
  int device = -1;
  uint64_t has_legacy_handle = 0;
  CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
  void* answers[] = {&device, &has_legacy_handle};
  if (cu().PointerGetAttributes(std::size(which), which, answers, address) || has_legacy_handle)
    return std::nullopt;
  Pool* pool = process.existing_pool(Kind::device, device);
  std::optional<Block> block = pool && pool->setting().maps_pages ? search(*pool, address) : std::nullopt;
  return block ? std::optional(SeenBlock{block->start, block->size, pool}) : std::nullopt;
}

Hooks query_hooks() {
  return {{"cuMemGetInfo_v2", to<get_info>},
          {"cuMemGetAddressRange_v2", to<get_range>},
          {"cuMemPoolGetAttribute", to<get_pool_attribute>},
          {"cuMemPoolSetAttribute", to<set_pool_attribute>},
          {"cuPointerGetAttribute", to<get_attribute>},
          {"cuPointerGetAttributes", to<get_attributes>},
          {"cuMemRetainAllocationHandle", to<retain_page>}};
}

}  // namespace vrampool::core::watch
