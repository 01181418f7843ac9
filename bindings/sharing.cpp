// The two ends of sharing device memory with another process. _sharing/ makes the handles.
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/unique_ptr.h>

#include "bindings.hpp"
#include "process/mark.hpp"
#include "sharing/borrower.hpp"
#include "sharing/lender.hpp"
#include "sharing/sockets.hpp"

namespace vrampool::python {
namespace {

Ticket ticket_of(const TicketWords& words) { return std::bit_cast<Ticket>(words); }

void bind_lender(nb::module_& module) {
  struct OwnLease {
    Sends::Hold hold;
    Address start;
  };
  nb::class_<OwnLease>(module, "OwnLease").def_ro("start", &OwnLease::start);
  nb::class_<Lender>(module, "Lender")
      .def_static("start", &Lender::start, nb::rv_policy::reference)
      .def("lend",
           [](Lender& lender, Address start, size_t size, Stream stream, uint64_t part) {
             std::optional<Ticket> ticket = lender.lend(start, size, stream, part);
             return ticket ? std::optional(std::bit_cast<TicketWords>(*ticket)) : std::nullopt;
           })
      .def(
          "borrow",
          [](Lender& lender, const TicketWords& words, int device, Stream stream) {
            Ticket ticket = ticket_of(words);
            return OwnLease{lender.sends.claim_here(ticket, device, stream), ticket.address};
          },
          WithoutGil())
      .def("waive",
           [](Lender& lender, const TicketWords& words) {
             lender.sends.waive(ticket_of(words).send, ticket_of(words).tag);
           })
      .def("end_part", [](Lender& lender, uint64_t part) { lender.sends.end_part(part); })
      .def("take_changed_parts", [](Lender& lender) { return lender.sends.take_changed_parts(); })
      .def("await_changed_parts", [](Lender& lender) { lender.sends.await_changed_parts(); }, WithoutGil());
}

void bind_borrower(nb::module_& module) {
  nb::class_<Borrower::Lease>(module, "Lease").def_ro("start", &Borrower::Lease::start);
  nb::class_<Borrower>(module, "Borrower")
      .def_static("start", [](int socket) { return Borrower::start(socket, heed_signals); })
      .def(
          "borrow",
          [](Borrower& borrower, const TicketWords& ticket, int device, Stream stream) {
            return borrower.borrow(ticket_of(ticket), device, stream);
          },
          WithoutGil())
      .def("waive", [](Borrower& borrower, const TicketWords& ticket) { borrower.waive(ticket_of(ticket)); })
      .def_prop_ro("has_lost_its_lender", &Borrower::has_lost_its_lender);

  nb::class_<WorkLog::Reader>(module, "LaterWork")
      .def(nb::init<int, Address, size_t>())
      .def("until_now", &WorkLog::Reader::until_now);
}

}  // namespace

void bind_sharing(nb::module_& module) {
  module.attr("PAGE_SIZE") = kPageSize;
  module.def("pool_holding", [](Address inside) -> std::optional<PoolName> {
    auto found = process.find(inside, Match::inside);
    if (!found) return std::nullopt;
    return PoolName{found->pool->setting().kind, found->pool->setting().device};
  });
  module.def("owner_at", [](Address inside) {
    auto found = process.find(inside, Match::inside);
    return found ? std::optional(as_text(process.owners.name(found->block.owner))) : std::nullopt;
  });
  module.def("is_whole_block", [](Address start, size_t size) -> std::optional<bool> {
    auto found = process.find(start, Match::inside);
    if (!found || found->pool->setting().kind != Kind::device) return std::nullopt;
    const Block& block = found->block;
    return !block.is_subdivided && block.start == start && block.size == round_up(size, kAlignment);
  });
  module.def("is_on_mapped_pages", [](Address inside) {
    auto found = process.find(inside, Match::inside);
    return found && found->pool->setting().maps_pages;
  });
  module.def("connect_to", connect_to);
  module.def("socket_file_of", socket_file_of);
  module.def("sweep_socket_files", sweep_socket_files, WithoutGil());
  bind_lender(module);
  bind_borrower(module);
}

}  // namespace vrampool::python
