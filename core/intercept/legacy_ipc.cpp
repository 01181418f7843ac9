// Legacy IPC handles for the pool's blocks. The driver has none for mapped pages, so ours carry a ticket.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include "intercept/blocks.hpp"
#include "intercept/waiting.hpp"
#include "sharing/borrower.hpp"
#include "sharing/lender.hpp"

namespace vrampool::core::watch {
namespace {

struct Handle {
  // A driver that is handed one finds no process or allocation of its own by these.
  char mark[24] = "vrampool legacy ipc 1";
  uint64_t sender = 0, device = 0;
  LoanTag tag = 0;
  Address start = 0;
  size_t size = 0;
};

// The first is for the sender's own network namespace, and the second for the others.
std::array<std::string, 2> sockets_of(uint64_t sender) {
  std::string name = "vrampool-" + std::to_string(sender);
  return {'\0' + name, "/dev/shm/" + name};
}

// -1 if the call failed.
int socket_at(const std::string& name, int (*call)(int, const sockaddr*, socklen_t), int flags) {
  sockaddr_un address{AF_UNIX, {}};
  auto size =
      static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + name.copy(address.sun_path, name.size()));
  int made = checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0), "socket");
  if (call(made, reinterpret_cast<sockaddr*>(&address), size) == 0) return made;
  close(made);
  return -1;
}

std::atomic<uint64_t> own_name = 0;

Lender& lender() {
  static Lender& started = []() -> Lender& {
    uint64_t name = 0;
    checked(static_cast<int>(getrandom(&name, sizeof name, 0)), "getrandom");
    std::vector<int> listeners;
    for (const std::string& address : sockets_of(name))
      if (int bound = socket_at(address, bind, 0); bound >= 0)
        listen(listeners.emplace_back(bound), SOMAXCONN);
    if (listeners.empty()) fail_sharing("it has no socket to answer on");
    own_name = name;
    std::atexit([] { process.is_forked() ? void() : void(unlink(sockets_of(own_name)[1].c_str())); });
    return Lender::start(listeners);
  }();
  return started;
}

struct Opened {
  SeenBlock block;
  CUcontext context;
  int device;
  std::unique_ptr<Borrower::Lease> lease;
};

struct Borrowing {
  std::mutex mutex;
  std::map<uint64_t, std::shared_ptr<Borrower>> by_sender;
  std::multimap<Address, Opened> opened;  // once for each time
};

Borrowing& borrowing() {
  static auto* all = new Borrowing;
  return *all;
}

std::shared_ptr<Borrower> borrower_from(uint64_t sender) {
  auto& [mutex, by_sender, opened] = borrowing();
  std::lock_guard lock(mutex);
  std::erase_if(by_sender, [](const auto& entry) { return entry.second->has_lost_its_lender(); });
  if (by_sender.contains(sender)) return by_sender[sender];
  for (const std::string& address : sockets_of(sender)) {
    int connected = socket_at(address, connect, SOCK_NONBLOCK);  // a stopped sender's backlog may be full
    if (connected < 0) continue;
    if (is_same_user(connected)) return by_sender[sender] = Borrower::start(connected, [] {});
    close(connected);
  }
  throw Hangup();
}

CUresult get_handle(Call& call, CUipcMemHandle* handle, CUdeviceptr address) {
  std::optional<SeenBlock> block = handle ? block_holding(address) : std::nullopt;
  if (!block) return call.pass_on();
  try {
    if (!block->pool) return CUDA_ERROR_INVALID_VALUE;
    Ticket ticket = lender().offer(Loan::begin(*block->pool, block->start).value());
    *handle = std::bit_cast<CUipcMemHandle>(Handle{.sender = own_name,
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
  auto handle = std::bit_cast<Handle>(bytes);
  if (std::memcmp(handle.mark, Handle().mark, sizeof handle.mark) != 0 || !start) return call.pass_on();
  if (flags & ~unsigned{CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS}) return CUDA_ERROR_INVALID_VALUE;
  int device = current_device();
  if (handle.sender == own_name) return CUDA_ERROR_INVALID_CONTEXT;  // as the driver says of its own
  try {
    Ticket ticket{handle.device, handle.tag, handle.start, handle.size, 0, 0};
    auto lease = borrower_from(handle.sender)->borrow(ticket, device, kLegacyStream);
    SeenBlock block{lease->start, handle.size, nullptr, handle.tag};
    std::lock_guard lock(borrowing().mutex);
    borrowing().opened.emplace(block.start, Opened{block, current_context(), device, std::move(lease)});
    *start = block.start;
    return CUDA_SUCCESS;
  } catch (const Error& error) {
    return error.status == VRAMPOOL_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_HANDLE;
  }
}

CUresult close_handle(Call& call, CUdeviceptr start) {
  auto& [mutex, by_sender, opened] = borrowing();
  auto entry = (void(std::lock_guard(mutex)), opened.extract(start));
  if (!entry) return call.pass_on();
  // Its sender may reuse the bytes once the lease has ended.
  CUresult result = wait_as_a_free_would(entry.mapped().context, entry.mapped().device).result;
  if (result != CUDA_SUCCESS) (void(std::lock_guard(mutex)), opened.insert(std::move(entry)));
  return result;
}

}  // namespace

std::optional<SeenBlock> opened_block_holding(Address address) {
  auto& [mutex, by_sender, opened] = borrowing();
  std::lock_guard lock(mutex);
  auto next = opened.upper_bound(address);
  if (next == opened.begin()) return std::nullopt;
  const SeenBlock& block = std::prev(next)->second.block;
  return address - block.start < block.size ? std::optional(block) : std::nullopt;
}

void close_blocks_opened_in(CUcontext ended) {
  auto& [mutex, by_sender, opened] = borrowing();
  std::lock_guard lock(mutex);
  std::erase_if(opened, [&](const auto& entry) { return entry.second.context == ended; });
}

Hooks legacy_ipc_hooks() {
  return {{"cuIpcGetMemHandle", to<get_handle>, 4010},
          {"cuIpcOpenMemHandle", to<open_handle>, 4010},
          {"cuIpcCloseMemHandle", to<close_handle>, 4010}};
}

}  // namespace vrampool::core::watch
