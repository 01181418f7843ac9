#include "sharing/sends.hpp"

namespace vrampool::core {

std::optional<Ticket> Sends::add(Address start, size_t size, Stream stream, uint64_t part) {
  auto found = process.find(start, Match::inside);
  if (!found || found->pool->setting().kind != Kind::device) return std::nullopt;
  std::optional<Loan> loan = Loan::begin(*found->pool, found->block.start);
  if (!loan || !loan->covers(start, size)) return std::nullopt;

  int device = found->pool->setting().device;
  Ticket ticket{static_cast<uint64_t>(device), loan->tag, start, size, part, ++last_send_};
  writes.record(ticket.send, device, stream);
  if (part) (void(std::lock_guard(mutex_)), holds_of_parts_.try_emplace(part));
  Hold held = hold(std::move(*loan), part);
  std::lock_guard lock(mutex_);
  unclaimed_.emplace(ticket.send, held);
  return ticket;
}

Sends::Hold Sends::claim(const Ticket& ticket) {
  Pool* pool = process.existing_pool(Kind::device, static_cast<int>(ticket.device));
  std::optional<Loan> loan = pool ? Loan::resume(*pool, ticket.tag) : std::nullopt;
  if (!loan || (ticket.part && !(void(std::lock_guard(mutex_)), holds_of_parts_.contains(ticket.part))))
    fail_sharing("it was received before, and its sender has freed it since: send it again");
  if (!loan->covers(ticket.address, ticket.size)) fail_sharing("its handle is damaged");
  Hold held = hold(std::move(*loan), ticket.part);
  waive(ticket.send, ticket.tag);
  return held;
}

Sends::Hold Sends::claim_here(const Ticket& ticket, int device, Stream stream) {
  Hold held = claim(ticket);
  if (Writes::Held point = writes.unfinished(ticket.send)) {
    Driver& driver = process.driver();
    DeviceScope scope(driver, process.resolve(device));
    // A capture can't wait for work outside it.
    meets_capture(stream, driver) ? driver.wait_on_host(point->event)
                                  : driver.wait_on_stream(stream, point->event);
  }
  return held;
}

void Sends::waive(uint64_t send, LoanTag tag) {
  Hold dropped_after_the_lock;
  std::lock_guard lock(mutex_);
  auto found = unclaimed_.find(send);
  if (found == unclaimed_.end() || found->second->tag != tag) return;
  dropped_after_the_lock = std::move(found->second);
  unclaimed_.erase(found);
}

Sends::Hold Sends::hold(Loan loan, uint64_t part) {
  if (!part) return std::make_shared<Loan>(std::move(loan));
  count_hold(part, 1);
  return Hold(new Loan(std::move(loan)), [this, part](const Loan* ended) {
    delete ended;
    if (!process.is_forked()) count_hold(part, -1);
  });
}

void Sends::count_hold(uint64_t part, int step) {
  std::lock_guard lock(mutex_);
  auto found = holds_of_parts_.find(part);
  if (found == holds_of_parts_.end()) return;
  int before = std::exchange(found->second, found->second + step);
  if (before > 0 && found->second > 0) return;
  changed_parts_.insert(part);
  has_changed_parts_.notify_all();
}

void Sends::end_part(uint64_t part) {
  std::lock_guard lock(mutex_);
  holds_of_parts_.erase(part);
  changed_parts_.erase(part);
}

std::vector<std::pair<uint64_t, bool>> Sends::take_changed_parts() {
  std::lock_guard lock(mutex_);
  std::vector<std::pair<uint64_t, bool>> changes;
  for (uint64_t part : changed_parts_) changes.emplace_back(part, holds_of_parts_.at(part) > 0);
  changed_parts_.clear();
  return changes;
}

void Sends::await_changed_parts() {
  std::unique_lock lock(mutex_);
  has_changed_parts_.wait(lock, [&] { return !changed_parts_.empty(); });
}

}  // namespace vrampool::core
