#include "sharing/borrower.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <bit>

namespace vrampool::core {

Borrower::Borrower(int socket, Interrupt interrupt) : interrupt_(interrupt), requests_(socket) {
  int ends[2];
  checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), "socketpair");
  notices_ = Descriptor(ends[0]);
  Message hello{Verb::hello};
  hello.descriptors.emplace_back(ends[1]);
  ask(hello);
}

std::shared_ptr<Borrower> Borrower::start(int socket, Interrupt interrupt) {
  std::shared_ptr<Borrower> borrower(new Borrower(socket, interrupt));
  std::thread(&Borrower::listen, borrower).detach();
  return borrower;
}

auto Borrower::borrow(const Ticket& ticket, int device, Stream stream) -> std::unique_ptr<Lease> {
  device = process.resolve(device);
  auto lease = std::make_unique<Lease>();
  std::lock_guard asking(asking_);
  // What it would have answered comes first, once it runs again.
  if (is_silent_ && !receive_message(requests_, kSlice)) fail_in_silence();
  is_silent_ = false;
  lease->number_ = ++last_number_;
  auto words = std::bit_cast<TicketWords>(ticket);
  ask({Verb::claim, lease->number_, {words.begin(), words.end()}});
  try {
    open(*lease, ticket, device, stream);
  } catch (...) {
    try {
      send_message(requests_, {Verb::give_back, 0, {lease->number_}}, kNoticePatience);
    } catch (const Error&) {  // the first failure says more
    }
    throw;
  }
  lease->borrower_ = shared_from_this();
  return lease;
}

void Borrower::open(Lease& lease, const Ticket& ticket, int device, Stream stream) {
  std::vector<PageName> run;
  Message answer{Verb::waiting};
  while (answer.verb != Verb::granted) {
    answer = await_answer(lease.number_);
    if (answer.verb == Verb::event) follow(answer.text, device, stream);
    for (size_t index = 0; index + 1 < answer.words.size(); index += 2)
      run.push_back({answer.words[index], answer.words[index + 1]});
  }
  lease.start = ticket.address - answer.words.at(answer.words.size() - 1);
  if (run.empty()) {
    lease.start += lease.slab_.emplace(device, answer.text).start;
  } else {
    ImportedPages& pages = (void(std::lock_guard(mutex_)), pages_.try_emplace(device, device).first->second);
    try {
      import_missing(pages, run, lease.number_);
    } catch (const Hangup&) {
      part();  // the other thread may have done so before the last import
      throw;
    }
    std::lock_guard lock(mutex_);
    if (has_lost_its_lender_) {
      pages.forget_all();
      throw Hangup();
    }
    lease.use_ = pages.begin_use(run);
    lease.pages_ = &pages;
    lease.start += lease.use_.start();
  }
}

void Borrower::ask(const Message& request) {
  if (!send_message(requests_, request, kAnswerPatience)) fail_in_silence();
}

Message Borrower::await_answer(uint64_t number) {
  // Counted in slices, so that time for which this process was stopped too does not count.
  for (int silent_slices = 0; silent_slices < kAnswerPatience / kSlice;) {
    auto asleep_at = std::chrono::steady_clock::now();
    std::optional<Message> answer = receive_message(requests_, kSlice);
    if (!answer) {
      interrupt_();
      silent_slices += std::chrono::steady_clock::now() - asleep_at >= kSlice;
    } else if (answer->verb == Verb::waiting) {
      silent_slices = 0;
    } else if (answer->number == number ||
               answer->number == 0) {  // others are to requests that were cut short
      if (answer->verb == Verb::failed) fail_sharing(answer->text);
      if (answer->lost_descriptors) fail_sharing("this process has too many files open to receive the pages");
      return std::move(*answer);
    }
  }
  fail_in_silence();
}

void Borrower::fail_in_silence() {
  is_silent_ = true;
  fail_sharing("its sender has not answered in " + std::to_string(kAnswerPatience.count()) +
               " s: it is stopped, or has too many files open");
}

void Borrower::follow(const std::string& event_handle, int device, Stream stream) {
  Driver& driver = process.driver();
  DeviceScope scope(driver, device);
  std::unique_lock lock(mutex_);
  auto known = events_.find({device, event_handle});
  Event event = known != events_.end() ? known->second : driver.import_event(event_handle);
  events_[{device, event_handle}] = event;
  if (!meets_capture(stream, driver)) return driver.wait_on_stream(stream, event);
  // A capture can't wait for work outside it.
  while (!driver.has_finished(event)) {
    lock.unlock();
    interrupt_();
    std::this_thread::sleep_for(Milliseconds(1));
    lock.lock();
    if (has_lost_its_lender_) throw Hangup();
  }
}

void Borrower::import_missing(ImportedPages& pages, const std::vector<PageName>& run, uint64_t lease) {
  for (size_t position = 0; position < run.size();) {
    Message request{Verb::export_pages, ++last_number_, {lease}};
    for (std::lock_guard lock(mutex_); position < run.size() && request.words.size() <= kPagesInARequest;
         ++position)
      if (!pages.has(run[position].key)) request.words.push_back(position);
    if (request.words.size() > 1) ask(request);
    for (size_t next = 1; next < request.words.size();) {
      Message batch = await_answer(request.number);
      std::lock_guard lock(mutex_);
      for (int descriptor : batch.descriptors) pages.import(run[request.words.at(next++)], descriptor);
    }
  }
}

Borrower::Lease::~Lease() {
  if (!borrower_ || process.is_forked()) return;
  slab_.reset();
  if (pages_) {
    std::lock_guard lock(borrower_->mutex_);
    pages_->end_use(use_);
  }
  borrower_->tell({Verb::give_back, 0, {number_}});
}

void Borrower::waive(const Ticket& ticket) { tell({Verb::waive, 0, {ticket.send, ticket.tag}}); }

void Borrower::tell(Message notice) noexcept {
  try {
    std::lock_guard lock(telling_);
    untold_.push_back(std::move(notice));
    send_notices(untold_.size() == 1 ? kNoticePatience : kNoTime);
    if (!untold_.empty()) has_untold_.ring();
  } catch (const std::exception&) {
    // The pages outlive their lender.
  }
}

void Borrower::send_notices(Milliseconds patience) {
  while (!untold_.empty() && send_message(notices_, untold_.front(), patience)) untold_.pop_front();
}

void Borrower::listen() {
  for (;;) {
    try {
      std::unique_lock telling(telling_);
      has_untold_.silence();
      send_notices(kNoTime);
      auto events = static_cast<short>(untold_.empty() ? POLLIN : POLLIN | POLLOUT);
      telling.unlock();
      pollfd watched[] = {{notices_, events, 0}, {has_untold_, POLLIN, 0}};
      poll(watched, std::size(watched), -1);
      std::optional<Message> recall = receive_message(notices_, kNoTime);
      if (!recall) continue;
      for (std::lock_guard lock(mutex_); auto& [device, pages] : pages_) pages.forget(recall->words);
      tell({Verb::unmapped});
    } catch (const Hangup&) {
      return part();
    } catch (const std::exception&) {
      std::this_thread::sleep_for(Milliseconds(100));
    }
  }
}

// Nobody else keeps the pages on the card now.
void Borrower::part() noexcept {
  std::lock_guard lock(mutex_);
  has_lost_its_lender_ = true;
  for (auto& [device, pages] : pages_) pages.forget_all();
  for (const auto& [name, event] : std::exchange(events_, {}))
    attempt_on(name.first, [&](Driver& driver) { driver.destroy_event(event); });
}

}  // namespace vrampool::core
