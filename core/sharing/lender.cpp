#include "sharing/lender.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "sharing/sockets.hpp"

namespace vrampool::core {
namespace {

std::atomic<Lender*> the_lender;

}  // namespace

Lender& Lender::start(const std::string& name) {
  process.driver();
  static Lender* lender = [] {
    the_lender = new Lender;
    process.pressure.add({Cost::cache, [](const Demand&) { return the_lender.load()->settle(), true; }});
    return the_lender.load();
  }();
  std::thread(&Lender::listen, lender, listen_as(name)).detach();
  return *lender;
}

std::optional<Ticket> Lender::lend(Address start, size_t size, Stream stream, uint64_t part) {
  std::optional<Ticket> ticket = sends.add(start, size, stream, part);
  if (ticket) settle_for(process.pool(Kind::device, static_cast<int>(ticket->device)));
  return ticket;
}

Ticket Lender::offer(const Loan& loan) {
  settle_for(loan.pool());
  return {
      static_cast<uint64_t>(loan.pool().setting().device), loan.tag, loan.block.start, loan.block.size, 0, 0};
}

void Lender::settle_for(Pool& pool) {
  pool.settle_loans_with([] { the_lender.load()->settle(); });
}

void Lender::listen(std::vector<Descriptor> listeners) {
  std::vector<pollfd> watched{{has_released_, POLLIN, 0}};
  for (int listener : listeners) watched.push_back({listener, POLLIN, 0});
  for (;;) {
    try {
      checked(poll(watched.data(), watched.size(), -1), "poll");
      if (watched[0].revents) {
        has_released_.silence();
        recall_released();
      }
      for (const pollfd& listener : std::span(watched).subspan(1))
        if (listener.revents) admit(listener.fd);
    } catch (const std::exception&) {  // such as too many open files, which may pass
      std::this_thread::sleep_for(Milliseconds(100));
    }
  }
}

void Lender::admit(int listener) {
  Descriptor socket(checked(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC), "accept"));
  if (!is_same_user(socket)) return;
  auto account = std::make_shared<Account>(sends, note_released, std::move(socket));
  std::lock_guard lock(mutex_);
  std::thread([this, account] {
    account->serve();
    std::lock_guard leaving(mutex_);
    accounts_.remove(account);
  }).detach();
  accounts_.push_back(account);
}

void Lender::note_released(int device, uint64_t serial) noexcept {
  Lender& lender = *the_lender;
  std::lock_guard lock(lender.released_mutex_);
  if (lender.released_.empty()) lender.has_released_.ring();
  try {
    lender.released_.push_back(Account::key_of(device, serial));
  } catch (const std::bad_alloc&) {
    // The page stays on the card until its borrowers exit.
  }
}

std::vector<std::shared_ptr<Account>> Lender::recall_released() {
  // Held throughout, so that whoever comes next finds the pages either here or in the accounts.
  std::lock_guard lock(mutex_);
  std::vector<PageKey> released = (void(std::lock_guard(released_mutex_)), std::exchange(released_, {}));
  for (const auto& account : accounts_) account->recall(released);
  return {accounts_.begin(), accounts_.end()};
}

void Lender::settle() {
  if (process.is_forked()) return;
  for (const auto& account : recall_released())
    while (account->catch_up()) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

}  // namespace vrampool::core
