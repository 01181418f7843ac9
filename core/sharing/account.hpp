// The lender's dealings with one borrower: its leases, and the pages that it may have mapped.
#pragma once

#include <deque>
#include <unordered_set>

#include "sharing/sends.hpp"

namespace vrampool::core {

class Account {
 public:
  Account(Sends& sends, PageListener listener, Descriptor socket)
      : sends_(sends), listener_(listener), requests_(std::move(socket)) {}

  static PageKey key_of(int device, uint64_t serial) {
    return serial * Process::kMostDevices + static_cast<uint64_t>(device);
  }

  // Until the borrower has gone. Its leases last till then, whatever else fails: it has the pages mapped.
  void serve();

  // Any thread may call these two, and neither waits.
  void recall(const std::vector<PageKey>& released);
  // Takes in the borrower's notices. True if it has yet to unmap pages, and is worth waiting for.
  bool catch_up();

 private:
  using Clock = std::chrono::steady_clock;

  // How long a borrower may take over one recall, before nobody waits for it any more.
  static constexpr Milliseconds kPatience{1000};
  static constexpr size_t kPagesInARecall = 256;

  struct Lease {
    Sends::Hold loan;
    std::vector<PageRef> pages;
  };

  bool greet();
  void answer(const Message& request);
  void grant(const Message& request);
  void order_after(uint64_t send, uint64_t number);
  void export_pages(const Message& request);
  void note(const Message& notice);
  void send_next_recall();

  Sends& sends_;
  const PageListener listener_;
  Descriptor requests_;
  Writes::Held event_told_;  // until the next request, by when the borrower has queued its wait

  std::mutex mutex_;
  Descriptor notices_;
  std::unordered_map<uint64_t, Lease> leases_;
  std::unordered_set<PageKey> exported_;
  // One of those. Whenever no export is open on the machine, the driver takes its books for them down and up
  // again, which takes ten times as long as sending a page.
  Descriptor kept_open_;
  std::deque<PageKey> to_recall_;
  std::optional<Clock::time_point> recalled_at_;  // of the one recall that is unanswered
};

}  // namespace vrampool::core
