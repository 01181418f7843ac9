// The sender's end of sharing device memory with another process.
#pragma once

#include "process/process.hpp"

namespace vrampool::core {

class Loan {
 public:
  Loan(PoolName pool, Address inside) : pool_(pool) {
    static std::atomic<LoanTag> last_tag = 0;
    auto lent = pool->begin_loan(inside, ++last_tag);
    if (!lent) unknown_pointer(inside);
    start_ = lent->first.start;
  }
  Loan(const Loan&) = delete;
  ~Loan() {
    if (!process.is_forked()) pool_->end_loan(start_);
  }

  bool maps_pages() const { return pool_->setting().maps_pages; }

  int export_page(Address start) const {
    DeviceScope scope(process.driver(), pool_.device);
    return process.driver().export_page(start);
  }

  // The handle of the block's slab, and where that starts.
  std::pair<std::string, Address> export_slab() const {
    DeviceScope scope(process.driver(), pool_.device);
    Address slab = process.driver().locate(start_).range_start;
    return {process.driver().export_slab(slab), slab};
  }

 private:
  PoolName pool_;
  Address start_;
};

}  // namespace vrampool::core
