// The two ends of sharing device memory with another process. _sharing/ carries the descriptors between them.
#include "bindings.hpp"

namespace vrampool::python {
namespace {

// For where there is nobody to tell of a failure. In a forked child it does nothing.
template <class Calls>
void attempt(int device, Calls calls) noexcept {
  try {
    DeviceScope scope(process.driver(), device);
    calls(process.driver());
  } catch (const std::exception&) {
  }
}

class Loan {
 public:
  Loan(PoolName pool, Address inside) : pool_(pool) {
    std::optional<Block> block = pool->begin_loan(inside);
    if (!block) unknown_pointer(inside);
    start_ = block->start;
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
  std::pair<nb::bytes, Address> export_slab() const {
    DeviceScope scope(process.driver(), pool_.device);
    Address slab = process.driver().locate(start_).range_start;
    std::string handle = process.driver().export_slab(slab);
    return {nb::bytes(handle.data(), handle.size()), slab};
  }

 private:
  PoolName pool_;
  Address start_;
};

// Whoever drops one of these two has waited for the work that uses it.
class BorrowedPages {
 public:
  BorrowedPages(int device, size_t pages) : device_(process.resolve(device)), size_(pages * kPageSize) {
    DeviceScope scope(process.driver(), device_);
    start = process.driver().reserve_addresses(size_, kPageSize);
  }
  BorrowedPages(const BorrowedPages&) = delete;
  ~BorrowedPages() {
    attempt(device_, [&](Driver& driver) {
      if (mapped_ > 0) driver.unmap(start, mapped_);
      driver.free_addresses(start, size_);
    });
  }

  void add(int descriptor) {
    if (mapped_ == size_) refuse("the sender sent more pages than it announced");
    Driver& driver = process.driver();
    DeviceScope scope(driver, device_);
    PageHandle page = driver.import_page(descriptor, kPageSize);
    try {
      driver.map(start + mapped_, kPageSize, page);
    } catch (...) {
      driver.release_page(page);
      throw;
    }
    mapped_ += kPageSize;
    driver.release_page(page);  // the mapping keeps it
    if (mapped_ < size_) return;
    driver.open(start, size_, {&device_, 1});
    // Enabling peer access does not cover mapped pages. As with the pools, a refusal concerns nobody yet.
    for (int peer = 0; peer < driver.device_count(); ++peer)
      if (peer != device_ && driver.can_reach(peer, device_))
        attempt(device_, [&](Driver&) { driver.open(start, size_, {&peer, 1}); });
  }

  Address start;

 private:
  int device_;
  size_t size_, mapped_ = 0;
};

class BorrowedSlab {
 public:
  BorrowedSlab(int device, nb::bytes handle) : device_(process.resolve(device)) {
    DeviceScope scope(process.driver(), device_);
    start = process.driver().import_slab({handle.c_str(), handle.size()});
  }
  BorrowedSlab(const BorrowedSlab&) = delete;
  ~BorrowedSlab() {
    attempt(device_, [&](Driver& driver) { driver.close_imported_slab(start); });
  }

  Address start;

 private:
  int device_;
};

}  // namespace

void bind_sharing(nb::module_& module) {
  module.attr("PAGE_SIZE") = kPageSize;
  module.def("pool_holding", [](Address inside) -> std::optional<PoolName> {
    auto found = process.find(inside, Match::inside);
    if (!found) return std::nullopt;
    return PoolName{found->pool->setting().kind, found->pool->setting().device};
  });
  nb::class_<Loan>(module, "Loan")
      .def(nb::init<PoolName, Address>())
      .def_prop_ro("maps_pages", &Loan::maps_pages)
      .def("export_page", &Loan::export_page)
      .def("export_slab", &Loan::export_slab);
  nb::class_<BorrowedPages>(module, "BorrowedPages")
      .def(nb::init<int, size_t>())
      .def("add", &BorrowedPages::add, WithoutGil())
      .def_ro("start", &BorrowedPages::start);
  nb::class_<BorrowedSlab>(module, "BorrowedSlab")
      .def(nb::init<int, nb::bytes>())
      .def_ro("start", &BorrowedSlab::start);
}

}  // namespace vrampool::python
