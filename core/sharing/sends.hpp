// The books of what this process has sent. A send keeps its block until it is first claimed or waived, and
// each claim keeps it until it is given back. After that, a ticket is good for as long as the block lives.
//
// Another allocator may cut a block into parts, and reuse them unseen. Only a part's owner can prevent that,
// so it is told when to.
#pragma once

#include <condition_variable>
#include <unordered_set>

#include "sharing/loan.hpp"
#include "sharing/wire.hpp"
#include "sharing/writes.hpp"

namespace vrampool::core {

class Sends {
 public:
  using Hold = std::shared_ptr<const Loan>;

  Writes writes;

  // None unless the bytes lie in one live block of a device pool. The receiver follows the stream's work.
  // `part` is 0, or a number that no other part ever has.
  std::optional<Ticket> add(Address start, size_t size, Stream stream, uint64_t part);
  Hold claim(const Ticket& ticket);
  // For the sending process itself, which needs no mapping.
  Hold claim_here(const Ticket& ticket, int device, Stream stream);
  void waive(uint64_t send, LoanTag tag);

  // Its owner has let go of it, so its tickets are void.
  void end_part(uint64_t part);
  // The parts that have gained their first hold or lost their last, and whether each is held.
  std::vector<std::pair<uint64_t, bool>> take_changed_parts();
  void await_changed_parts();

 private:
  Hold hold(Loan loan, uint64_t part);
  void count_hold(uint64_t part, int step);

  std::atomic<uint64_t> last_send_ = 0;
  // A Hold is never dropped under it.
  std::mutex mutex_;
  std::unordered_map<uint64_t, Hold> unclaimed_;
  std::unordered_map<uint64_t, int> holds_of_parts_;
  std::unordered_set<uint64_t> changed_parts_;
  std::condition_variable has_changed_parts_;
};

}  // namespace vrampool::core
