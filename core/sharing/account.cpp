#include "sharing/account.hpp"

#include <poll.h>

#include <bit>

namespace vrampool::core {

void Account::serve() {
  try {
    if (!greet()) return;
    for (;;) {
      pollfd sockets[] = {{requests_, POLLIN, 0}, {notices_, POLLIN, 0}};
      poll(sockets, std::size(sockets), -1);
      if (sockets[1].revents) catch_up();
      if (!sockets[0].revents) continue;
      uint64_t number = 0;
      try {
        if (std::optional<Message> request = receive_message(requests_, kNoTime)) {
          number = request->number;
          answer(*request);
        }
      } catch (const Hangup&) {
        throw;
      } catch (const std::exception& error) {
        send_message(requests_, {Verb::failed, number, {}, std::string(error.what())});
      }
    }
  } catch (const Hangup&) {
    catch_up();                      // a waiver outlives the process that gave it
  } catch (const std::exception&) {  // it can't be answered any more, but still uses its leases
    while (!has_hung_up(requests_, kForever)) continue;
  }
}

bool Account::greet() {
  std::optional<Message> hello;
  while (!hello) hello = receive_message(requests_, kForever);
  if (hello->lost_descriptors)
    send_message(requests_, {Verb::failed, 0, {}, "its sender has too many files open"});
  if (hello->verb != Verb::hello || hello->descriptors.size() != 1) return false;
  std::lock_guard lock(mutex_);
  notices_ = std::move(hello->descriptors[0]);
  return true;
}

void Account::answer(const Message& request) {
  event_told_ = nullptr;
  if (request.verb == Verb::claim) return grant(request);
  if (request.verb == Verb::export_pages) return export_pages(request);
  std::lock_guard lock(mutex_);
  note(request);  // of a claim that was cut short, which it must not overtake
}

void Account::grant(const Message& request) {
  TicketWords words;
  if (request.words.size() != words.size()) fail_sharing("its handle is damaged");
  std::ranges::copy(request.words, words.begin());
  auto ticket = std::bit_cast<Ticket>(words);
  Lease lease{sends_.claim(ticket), {}};
  Pool& pool = lease.loan->pool();
  int device = pool.setting().device;
  Message granted{Verb::granted, request.number};
  Address start;
  if (pool.setting().maps_pages) {
    if (!process.driver().plan_pages(device, kPageSize).traits.descriptor)
      fail_sharing(
          "its sender's driver can't share mapped pages: run the sender with VRAMPOOL_MAPPING=slabs");
    lease.pages = pool.pages_under({ticket.address, ticket.size}, listener_);
    start = lease.pages.at(0).start;
  } else {
    DeviceScope scope(process.driver(), device);
    start = process.driver().locate(ticket.address).range_start;
    granted.text = process.driver().export_slab(start);
  }
  order_after(ticket.send, request.number);
  if (ticket.send == Ticket::kLoose) lease.loan = std::make_shared<Loan>(lease.loan->loose());
  for (const PageRef& page : lease.pages) {
    if (granted.words.size() + 3 > Message::kMostWords)
      send_message(requests_, {Verb::more_pages, request.number, std::exchange(granted.words, {})});
    granted.words.insert(granted.words.end(), {key_of(device, page.serial), page.size});
  }
  granted.words.push_back(start);
  std::unique_lock lock(mutex_);
  leases_.emplace(request.number, std::move(lease));
  lock.unlock();
  send_message(requests_, granted);
}

void Account::order_after(uint64_t send, uint64_t number) {
  Writes::Held point = sends_.writes.unfinished(send);
  if (!point) return;
  if (!point->handle.empty()) {
    event_told_ = point;
    send_message(requests_, {Verb::event, number, {}, point->handle});
    return;
  }
  constexpr int kPollsForASign = 1000;
  for (int polls = 1; !point->has_finished(); ++polls) {
    if (polls % kPollsForASign == 0) send_message(requests_, {Verb::waiting, number});
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

// A few at a time, so that the borrower imports some while the next are exported.
void Account::export_pages(const Message& request) {
  std::unique_lock lock(mutex_);
  const Lease& lease = leases_.at(request.words.at(0));
  Sends::Hold loan = lease.loan;
  int device = loan->pool().setting().device;
  std::vector<Address> starts;
  PageKey last = 0;
  for (uint64_t position : std::span(request.words).subspan(1)) {
    starts.push_back(lease.pages.at(position).start);
    exported_.insert(last = key_of(device, lease.pages[position].serial));
  }
  lock.unlock();
  DeviceScope scope(process.driver(), device);
  Message batch{Verb::exported, request.number};
  for (size_t index = 0; index < starts.size(); ++index) {
    batch.descriptors.emplace_back(process.driver().export_page(starts[index]));
    if (batch.descriptors.size() < Message::kMostDescriptors || index + 1 == starts.size()) continue;
    send_message(requests_, batch);
    batch.descriptors.clear();
  }
  loan.reset();  // with the last answer the borrower can give the block back, before this thread runs again
  send_message(requests_, batch);
  lock.lock();
  if (exported_.contains(last)) kept_open_ = std::move(batch.descriptors.back());
}

void Account::recall(const std::vector<PageKey>& released) {
  std::lock_guard lock(mutex_);
  for (PageKey key : released)
    if (exported_.erase(key)) to_recall_.push_back(key);
  if (!to_recall_.empty()) kept_open_ = {};
  send_next_recall();
}

bool Account::catch_up() {
  std::lock_guard lock(mutex_);
  if (notices_ < 0) return false;
  try {
    while (std::optional<Message> notice = receive_message(notices_, kNoTime)) note(*notice);
  } catch (const std::exception&) {
    // The caller needs the memory, and serve() may not run soon.
    if (has_hung_up(requests_, kNoTime)) leases_.clear();
    return false;
  }
  return recalled_at_ && Clock::now() - *recalled_at_ < kPatience;
}

void Account::note(const Message& notice) {
  if (notice.verb == Verb::give_back) {
    for (uint64_t lease : notice.words) leases_.erase(lease);
  } else if (notice.verb == Verb::waive) {
    sends_.waive(notice.words.at(0), notice.words.at(1));
  } else if (notice.verb == Verb::unmapped) {
    recalled_at_.reset();
    send_next_recall();
  }
}

// One at a time, so the socket is never full.
void Account::send_next_recall() {
  if (recalled_at_ || to_recall_.empty()) return;
  auto end = to_recall_.begin() + static_cast<ptrdiff_t>(std::min(to_recall_.size(), kPagesInARecall));
  try {
    if (!send_message(notices_, {Verb::recall, 0, {to_recall_.begin(), end}}, kNoTime)) return;
  } catch (const Error&) {
    return;
  }
  to_recall_.erase(to_recall_.begin(), end);
  recalled_at_ = Clock::now();
}

}  // namespace vrampool::core
