// The sender's end of sharing device memory. Its threads need no GIL, so a sender that is busy still answers.
#pragma once

#include <list>

#include "sharing/account.hpp"

namespace vrampool::core {

class Lender {
 public:
  // Answers under this name, too. There is one lender in a process, and it is never destroyed.
  static Lender& start(const std::string& name);

  Sends sends;

  // As Sends::add.
  std::optional<Ticket> lend(Address start, size_t size, Stream stream, uint64_t part);
  // Good for as long as the block lives. It neither keeps the block, nor orders the receiver's work.
  Ticket offer(const Loan& loan);

 private:
  Lender() = default;

  static void settle_for(Pool& pool);

  // Hears what has been given back, and waits a bounded time for released pages to be unmapped.
  void settle();
  void listen(std::vector<Descriptor> listeners);
  void admit(int listener);
  static void note_released(int device, uint64_t serial) noexcept;
  // Returns the accounts.
  std::vector<std::shared_ptr<Account>> recall_released();

  std::mutex mutex_;
  std::list<std::shared_ptr<Account>> accounts_;

  // Taken under a pool's lock, so no other is taken under it.
  std::mutex released_mutex_;
  std::vector<PageKey> released_;
  Bell has_released_;
};

}  // namespace vrampool::core
