// What another process would know of a pool's pages, checked against the device's own account of them.
#pragma once

#include <set>

#include "driver/simulated/simulated_driver.hpp"
#include "pool/pool.hpp"

namespace model {

using namespace vrampool::core;

inline void require(bool condition, const std::string& otherwise) {
  if (!condition) throw std::logic_error(otherwise);
}

// With these, blocks of a few pages reach both zones, and a few trims count.
constexpr PageRules kSmallRules{.least_coarse_block = 8 * kMiB,
                                .largest_page = 20 * kMiB,
                                .pages_per_pool = 16,
                                .pages_in_a_hurry = 2,
                                .pages_per_ceiling = 4,
                                .least_trim = 8 * kMiB};

class NamedPages {
 public:
  // The kinds of page and of remaking that all programs have met, so that a test can tell what they cover.
  static inline std::set<std::string> sights;

  NamedPages() {
    told_.clear();
    told_.reserve(1 << 16);  // the listener may not allocate
  }

  const std::vector<uint64_t>& told() const { return told_; }

  // The device gives one extent for each page that the bytes touch.
  std::vector<PageRef> under(Block bytes, Pool& pool, const std::vector<SimulatedMemory::Extent>& extents) {
    std::vector<PageRef> pages =
        pool.pages_under(bytes, [](int, uint64_t serial) noexcept { told_.push_back(serial); });
    require(pages.size() == extents.size(), "a block's pages were miscounted");
    for (size_t at = 0; at < pages.size(); ++at) {
      const PageRef& page = pages[at];
      Address start = std::max(page.start, bytes.start),
              end = std::min(page.start + page.size, bytes.start + bytes.size);
      require(end - start == extents[at].size, "a page has the wrong size or place");
      SimulatedMemory::Extent whole{extents[at].offset - (start - page.start), page.size};
      require(by_serial_.try_emplace(page.serial, whole).first->second == whole, "two pages have one serial");
      require(by_offset_.try_emplace(whole.offset, page.serial).first->second == page.serial,
              "a page has two serials");
      require(std::ranges::count(pages, page.serial, &PageRef::serial) == 1, "a block has a page twice");
      sights.insert("a page of " + std::to_string(page.size / kMiB) + " MiB");
    }
    return pages;
  }

  // Pages that go while a request is served are remade.
  void note_remakes(size_t told_before, size_t block) {
    std::string kind = block <= kLargestSmall ? "small" : "medium";
    for (uint64_t serial : std::span(told_).subspan(told_before))
      if (block < kSmallRules.least_coarse_block && by_serial_.at(serial).size > kPageSize)
        sights.insert("a large page remade for a " + kind + " block");
  }

  void check_are_kept(const std::vector<PageRef>& pages) {
    gone_.insert(told_.begin() + static_cast<ptrdiff_t>(gone_.size()), told_.end());
    require(gone_.size() == told_.size(), "a page went twice");
    for (const PageRef& page : pages) require(!gone_.contains(page.serial), "a live block's page went");
  }
  void check_all_are_gone() const { require(told_.size() == by_serial_.size(), "a page went unannounced"); }

 private:
  static inline std::vector<uint64_t> told_;

  std::set<uint64_t> gone_;
  std::map<uint64_t, SimulatedMemory::Extent> by_serial_;
  std::map<size_t, uint64_t> by_offset_;
};

}  // namespace model
