// Legacy IPC handles for the pool's blocks. The driver has none for mapped pages, so ours carry a ticket.
#include <unistd.h>

#include <cstring>

#include "driver/cuda/checkpoints.hpp"
#include "intercept/askers.hpp"
#include "intercept/blocks.hpp"
#include "intercept/waiting.hpp"
#include "sharing/borrower.hpp"
#include "sharing/lender.hpp"
#include "sharing/sockets.hpp"

namespace vrampool::core::watch {
namespace {

struct Handle {
  // A driver that is handed one finds no process or allocation of its own by these.
  char mark[23] = "vrampool legacy ipc 1";
  bool is_loose = false;  // see Ticket::kLoose
  uint64_t sender = 0, device = 0;
  LoanTag tag = 0;
  Address start = 0;
  size_t size = 0;
};

std::atomic<uint64_t> own_name = 0;

Lender& lender() {
  static Lender& started = []() -> Lender& {
    uint64_t name = 0;
    checked(static_cast<int>(getrandom(&name, sizeof name, 0)), "getrandom");
    Lender& fresh = Lender::start(std::to_string(name));
    own_name = name;
    std::atexit([] {
      if (!process.is_forked()) unlink(socket_file_of(std::to_string(own_name)).c_str());
    });
    return fresh;
  }();
  return started;
}

struct Opened {
  SeenBlock block;
  CUcontext context;
  int device;
  std::unique_ptr<Borrower::Lease> lease;
};

std::mutex borrowing_mutex;
auto& by_sender = *new std::map<uint64_t, std::shared_ptr<Borrower>>;
auto& opened_blocks = *new std::multimap<Address, Opened>;  // once for each time

std::shared_ptr<Borrower> borrower_from(uint64_t sender) {
  std::lock_guard lock(borrowing_mutex);
  std::erase_if(by_sender, [](const auto& entry) { return entry.second->has_lost_its_lender(); });
  if (by_sender.contains(sender)) return by_sender[sender];
  int connected = connect_to(std::to_string(sender));
  if (connected < 0) throw Hangup();
  return by_sender[sender] = Borrower::start(connected, [] {});
}

// These two libraries' own caches reuse a freed array, whoever has its segment open. Any other block keeps
// its bytes until the receiver closes, as the driver's do, unless that is a receiver that never closes.
bool is_reused_once_freed(const SeenBlock& block, const Call& call) {
  const std::string& owner =
      process.owners.name(block.pool->block_at(block.start, Match::start).value().owner);
  return owner == "torch" || owner == "cupy" || asker_of(call).caches_handles;
}

CUresult get_handle(Call& call, CUipcMemHandle* handle, CUdeviceptr address) {
  Checkpoints::rule_out(Checkpoints::kShares);
  std::optional<SeenBlock> block = handle ? block_holding(address) : std::nullopt;
  if (!block) return call.pass_on();
  try {
    if (!block->pool) return CUDA_ERROR_INVALID_VALUE;
    Ticket ticket = lender().offer(Loan::begin(*block->pool, block->start).value());
    *handle = std::bit_cast<CUipcMemHandle>(Handle{.is_loose = is_reused_once_freed(*block, call),
                                                   .sender = own_name,
                                                   .device = ticket.device,
                                                   .tag = ticket.tag,
                                                   .start = block->start,
                                                   .size = block->size});
    return CUDA_SUCCESS;
  } catch (const std::exception&) {
    return CUDA_ERROR_MAP_FAILED;  // the driver's handle would be that of a whole slab
  }
}

CUresult open_handle(Call& call, CUdeviceptr* start, CUipcMemHandle bytes, unsigned flags) {
  Checkpoints::rule_out(Checkpoints::kShares);
  auto handle = std::bit_cast<Handle>(bytes);
  if (std::memcmp(handle.mark, Handle().mark, sizeof handle.mark) != 0 || !start) return call.pass_on();
  if (flags & ~unsigned{CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS}) return CUDA_ERROR_INVALID_VALUE;
  int device = current_device();
  if (handle.sender == own_name) return CUDA_ERROR_INVALID_CONTEXT;  // as the driver says of its own
  try {
    Ticket ticket{handle.device, handle.tag, handle.start,
                  handle.size,   0,          handle.is_loose ? Ticket::kLoose : 0};
    auto lease = borrower_from(handle.sender)->borrow(ticket, device, kLegacyStream);
    SeenBlock block{lease->start, handle.size, nullptr, handle.tag};
    std::lock_guard lock(borrowing_mutex);
    opened_blocks.emplace(block.start, Opened{block, current_context(), device, std::move(lease)});
    *start = block.start;
    return CUDA_SUCCESS;
  } catch (const Error& error) {
    return error.status == VRAMPOOL_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_HANDLE;
  }
}

CUresult close_handle(Call& call, CUdeviceptr start) {
  auto entry = (void(std::lock_guard(borrowing_mutex)), opened_blocks.extract(start));
  if (!entry) return call.pass_on();
  // Its sender may reuse the bytes once the lease has ended.
  CUresult result = wait_as_a_free_would(entry.mapped().context, entry.mapped().device).result;
  if (result != CUDA_SUCCESS)
    (void(std::lock_guard(borrowing_mutex)), opened_blocks.insert(std::move(entry)));
  return result;
}

}  // namespace

std::optional<SeenBlock> opened_block_holding(Address address) {
  std::lock_guard lock(borrowing_mutex);
  auto next = opened_blocks.upper_bound(address);
  if (next == opened_blocks.begin()) return std::nullopt;
  const SeenBlock& block = std::prev(next)->second.block;
  return address - block.start < block.size ? std::optional(block) : std::nullopt;
}

void close_blocks_opened_in(CUcontext ended) {
  std::lock_guard lock(borrowing_mutex);
  std::erase_if(opened_blocks, [&](const auto& entry) { return entry.second.context == ended; });
}

Hooks legacy_ipc_hooks() {
  return {{"cuIpcGetMemHandle", to<get_handle>},
          {"cuIpcOpenMemHandle", to<open_handle>},
          {"cuIpcOpenMemHandle_v2", to<open_handle>},
          {"cuIpcCloseMemHandle", to<close_handle>}};
}

}  // namespace vrampool::core::watch
