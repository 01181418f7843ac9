// The receiver's end of sharing device memory, for one sender. It uses no pool of its own. Its thread needs
// no GIL, so a receiver that is busy still gives up the pages that the sender has released.
#pragma once

#include <deque>
#include <map>

#include "sharing/imports.hpp"

namespace vrampool::core {

class Borrower : public std::enable_shared_from_this<Borrower> {
 public:
  // The sender's bytes, at `start`. Whoever drops it has waited for the work that uses them.
  class Lease {
   public:
    ~Lease();
    Address start = 0;

   private:
    friend Borrower;
    std::shared_ptr<Borrower> borrower_;
    uint64_t number_ = 0;
    ImportedPages* pages_ = nullptr;
    ImportedPages::Use use_;
    std::optional<ImportedSlab> slab_;
  };

  // Called now and then during a wait, which it may end by throwing.
  using Interrupt = void (*)();

  // Takes over a socket that is connected to a lender.
  static std::shared_ptr<Borrower> start(int socket, Interrupt interrupt);

  // Later work on the stream follows what the sender had queued.
  std::unique_ptr<Lease> borrow(const Ticket& ticket, int device, Stream stream);
  // Says that the ticket won't be claimed.
  void waive(const Ticket& ticket);
  bool has_lost_its_lender() const { return has_lost_its_lender_; }

 private:
  // For a sign of life from the lender.
  static constexpr std::chrono::seconds kAnswerPatience{15};
  static constexpr Milliseconds kSlice{100};
  // For room in the socket of notices. After that they queue here.
  static constexpr Milliseconds kNoticePatience{1000};
  // Well under the usual 1,024 descriptors that a user may have in flight.
  static constexpr size_t kPagesInARequest = 64;

  Borrower(int socket, Interrupt interrupt);

  void open(Lease& lease, const Ticket& ticket, int device, Stream stream);
  [[noreturn]] void fail_in_silence();
  void ask(const Message& request);
  Message await_answer(uint64_t number);
  void follow(const std::string& event_handle, int device, Stream stream);
  void import_missing(ImportedPages& pages, const std::vector<PageName>& run, uint64_t lease);
  void tell(Message notice) noexcept;
  void send_notices(Milliseconds patience);
  void listen();
  void part() noexcept;

  const Interrupt interrupt_;
  std::atomic<bool> has_lost_its_lender_ = false;

  std::mutex asking_;
  Descriptor requests_;
  uint64_t last_number_ = 0;
  bool is_silent_ = false;  // then only the first request has the patience

  // Never held during a wait for the lender.
  std::mutex mutex_;
  std::map<int, ImportedPages> pages_;
  std::map<std::pair<int, std::string>, Event> events_;

  std::mutex telling_;
  Descriptor notices_;
  std::deque<Message> untold_;
  Bell has_untold_;
};

}  // namespace vrampool::core
