// Memory as pages mapped into one range of addresses, where any whole page can be given back.
// A page may also be vacated: it keeps its addresses and its place in the books, with no memory behind it.
#pragma once

#include <map>
#include <optional>

#include "driver/driver.hpp"
#include "supply/chores.hpp"
#include "supply/supply.hpp"

namespace vrampool::core {

class Pages {
 public:
  // New pages at the front of a stretch of unmapped addresses.
  struct Growth {
    Range* gap;
    size_t size;
  };

  Pages(CountedDriver& driver, FreeSpace& space, int device);

  Chores chores;

  size_t bytes() const { return bytes_; }  // on the card
  size_t host_bytes() const { return host_bytes_; }
  size_t capacity() const { return capacity_; }  // of the card
  bool is_home(Address address) const;
  bool is_in_host_zone(Address page) const { return page - home_.start >= home_.size; }
  // Pages of the card's zones that found no room there when they woke, and lie in host memory.
  bool has_strays() const { return strays_ > 0; }
  // The first run of these whole pages that lies there, or none.
  Span first_on_host(Span pages) const;
  bool has_host_zone() const { return !host_homes_.empty(); }
  size_t count() const { return pages_.size(); }
  bool has_page(Address start) const { return pages_.contains(start); }
  bool is_vacated(Address page) const { return !pages_.at(page).handle; }
  Span page_at(Address address) const;
  // The pages that these mapped bytes cover wholly, and those that they touch.
  Span covered_by(Span bytes) const;
  Span touched_by(Span bytes) const;
  uint64_t serial_of(Address page, PageListener listener);

  // The least growth in a zone that makes a hole of this size, counting the free bytes before a gap.
  std::optional<Growth> plan(size_t size, Zone zone, Lane& lane, const Holes& holes);
  // Wherever there is room, in this zone or else in finer ones. Empty if there is too little.
  std::vector<Growth> plan_anywhere(size_t size, Zone zone);
  // If the zone has too few addresses, it gets enough for `most` bytes.
  std::vector<Growth> plan_on_host(size_t size, size_t most);
  // Adds clean pages, all or none.
  void grow(std::span<const Growth> growths, Cut cut);

  // The highest clean pages of the zones from `finest` up, until they have this many bytes.
  Holes highest_clean(size_t bytes, Zone finest, size_t most_holes) const;
  // Takes such pages off the books, and queues the calls that give them back.
  void release(const Holes& pages);

  // Each one that is not vacated, lowest first.
  std::vector<Span> present() const;
  // Visits the runs of pages that are not vacated, among these whole pages.
  template <class Visit>
  void for_each_present(Span pages, Visit visit) const {
    if (vacated_ == 0) return visit(pages);
    for (auto page = pages_.find(pages.start); page != pages_.end() && page->first < pages.end();) {
      Span run{page->first, 0};
      for (; run.end() < pages.end() && page->second.handle; ++page) run.size += page->second.size;
      if (run.size > 0)
        visit(run);
      else
        ++page;
    }
  }
  // Where else a run of pages is mapped.
  struct Image {
    Address start;
    Span home;
  };
  // Both are all or none, for runs that are all present or all vacated. Pages that pass the room on the card
  // go to the host. They have any contents.
  void vacate(std::span<const Span> runs, std::span<const Image> images);
  void refill(std::span<const Span> runs, std::span<const Image> images, size_t room, size_t host_room);

  // Maps these runs of pages side by side at `start`, all or none. A failure takes one chore. Returns how
  // many pages there are.
  size_t map(Address start, std::span<const Span> runs) { return map(pages_, start, runs); }

  // False if the device had access already. Later mappings are open to it; see reopen() for earlier ones.
  bool add_reader(int device);
  void remove_last_reader() { readers_.pop_back(); }
  void reopen();
  void open(Span mapped) { driver_->open(mapped.start, mapped.size, readers_); }

 private:
  struct Page {
    size_t size;
    std::optional<PageHandle> handle{};
    uint64_t serial = 0;  // given when it is first asked for
    bool is_on_host = false, is_stray = false;
  };
  using Table = std::map<Address, Page>;

  size_t map(const Table& table, Address start, std::span<const Span> runs);
  void create(Page& page);
  void give_up(Page& page);
  size_t& count_for(const Page& page) { return page.is_on_host ? host_bytes_ : bytes_; }
  Bins& gaps(Zone zone) { return unmapped_.bins(false, zone); }

  CountedDriver& driver_;
  FreeSpace& space_;
  std::vector<int> readers_;  // the pool's own device first
  Span home_{};
  std::vector<Span> host_homes_;
  Table pages_;
  size_t capacity_ = 0, bytes_ = 0, host_bytes_ = 0;
  size_t vacated_ = 0, strays_ = 0;  // pages
  Lane unmapped_;
  uint64_t last_serial_ = 0;
  PageListener listener_ = nullptr;
};

}  // namespace vrampool::core
