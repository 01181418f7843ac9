// Another process's memory on one device of this one. Its pages stay mapped after use, in case they come
// again. That takes no memory for as long as their owner keeps them too.
#pragma once

#include <list>

#include "process/process.hpp"
#include "sharing/wire.hpp"

namespace vrampool::core {

// For where there is nobody to tell of a failure. It does nothing in a forked child, or once the process is
// exiting: a sender that exits at the same time would set off calls while the driver is being taken down.
void attempt_on(int device, const std::function<void(Driver&)>& calls) noexcept;

struct PageName {
  PageKey key;
  size_t size;
};

// Pages are known by key alone, never by the owner's address, so a stale one can't stand in for a new one.
class ImportedPages {
  struct Place {
    PageName page;
    Address start;
    size_t users = 0;
    bool is_mapped = false;
  };
  // Pages side by side. It serves any run of them.
  struct Window {
    Address start;
    size_t size;
    std::vector<Place> places;
    size_t users = 0, mapped = 0;
  };
  using Windows = std::list<Window>;

 public:
  struct Use {
    Windows::iterator window;
    size_t first, count;
    Address start() const { return window->places[first].start; }
  };

  explicit ImportedPages(int device);
  ImportedPages(const ImportedPages&) = delete;
  ~ImportedPages() { forget_all(); }

  bool has(PageKey key) const { return pages_.contains(key); }
  void import(PageName page, int descriptor);
  // Of pages that it has. The same run gets the same address for as long as it is in use.
  Use begin_use(const std::vector<PageName>& run);
  // The caller has waited for the work that used them.
  void end_use(const Use& use) noexcept;
  // Their owner has given these up, or all. What is in use goes when that ends.
  void forget(std::span<const PageKey> keys) noexcept;
  void forget_all() noexcept;

 private:
  // Windows overlap, and runs that never repeat would pile them up. So there is a most for each page.
  static constexpr size_t kMappingsPerPage = 4, kSpareMappings = 64;

  struct Page {
    PageHandle handle;
    std::vector<std::pair<Windows::iterator, size_t>> places;  // oldest first
    bool is_given_up = false;
  };

  std::optional<Use> find(const std::vector<PageName>& run) const;
  Use map(const std::vector<PageName>& run);
  void open(const Window& window);
  void evict();
  void close(Windows::iterator window);
  void unmap(Windows::iterator window, size_t position);
  void forget(PageKey key);

  const int device_;
  std::vector<int> peers_;
  std::unordered_map<PageKey, Page> pages_;
  Windows windows_;  // least recently used first
  size_t mappings_ = 0;
};

// It is closed after each use, since its owner may not free a slab that is open elsewhere.
class ImportedSlab {
 public:
  ImportedSlab(int device, const std::string& handle) : device_(process.resolve(device)) {
    DeviceScope scope(process.driver(), device_);
    start = process.driver().import_slab(handle);
  }
  ImportedSlab(const ImportedSlab&) = delete;
  ~ImportedSlab() {
    attempt_on(device_, [&](Driver& driver) { driver.close_imported_slab(start); });
  }

  Address start;

 private:
  int device_;
};

}  // namespace vrampool::core
