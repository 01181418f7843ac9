// Memory as pages mapped into one range of addresses, where any whole page can be given back.
// A page keeps its addresses, and its place in the books, wherever its bytes lie.
#pragma once

#include <map>
#include <optional>

#include "supply/chores.hpp"
#include "supply/page.hpp"
#include "supply/supply.hpp"

namespace vrampool::core {

class Pages {
 public:
  // New pages at the front of a stretch of unmapped addresses.
  struct Growth {
    Range* gap;
    size_t size;
  };

  using Table = std::map<Address, Page>;
  struct Bytes {
    size_t on_card = 0, overflow = 0, asleep = 0;  // each page is in one of these
    size_t unmapped = 0, stored = 0;

    size_t off_card() const { return overflow + asleep; }
  };

  Pages(CountedDriver& driver, FreeSpace& space, int device);

  Chores chores;

  const Bytes& bytes() const { return bytes_; }
  size_t capacity() const { return capacity_; }  // of the card
  const std::vector<Span>& homes() const { return homes_; }
  bool is_home(Address address) const;
  const Table& table() const { return pages_; }
  Span page_at(Address address) const;
  // Visits the start and the record of each page that these bytes touch.
  template <class Visit>
  void for_each(Span bytes, Visit visit) const {
    for (auto page = std::prev(pages_.upper_bound(bytes.start));
         page != pages_.end() && page->first < bytes.end(); ++page)
      visit(page->first, page->second);
  }
  // The pages that these mapped bytes cover wholly, and those that they touch.
  Span covered_by(Span bytes) const;
  Span touched_by(Span bytes) const;
  uint64_t serial_of(Address page, PageListener listener);

  // The least growth in a zone that makes a hole of this size, counting the free bytes before a gap.
  std::optional<Growth> plan(size_t size, Zone zone, Lane& lane, const Holes& holes);
  // Wherever there is room, in this zone or else in the fine one. Empty if there is too little.
  std::vector<Growth> plan_anywhere(size_t size, Zone zone);
  // Adds clean pages, all or none. Blank ones are asleep.
  void grow(std::span<const Growth> growths, Cut cut, bool are_blank = false);

  // The highest clean pages of the zones from `finest` up, until they have this many bytes.
  Holes highest_clean(size_t bytes, Zone finest, size_t most_holes) const;
  // Takes such pages off the books, and queues the calls that give them back.
  void release(const Holes& pages);

  // Visits the runs of pages that are mapped, among these whole pages.
  template <class Visit>
  void for_each_mapped(Span pages, Visit visit) const {
    if (bytes_.unmapped == 0) return visit(pages);
    Span run{0, 0};
    for_each(pages, [&](Address start, const Page& page) {
      if (page.handle) run = {run.size > 0 ? run.start : start, run.size + page.size};
      if (run.size > 0 && (!page.handle || run.end() == pages.end())) visit(std::exchange(run, {0, 0}));
    });
  }

  // For the mover. Both are all or none, for pages in order.
  struct Change {
    Span page;
    StorePtr store;
  };
  // Where else a run of pages is mapped.
  struct Image {
    Address start;
    Span home;
  };
  using FindImages = std::function<std::vector<Image>(std::span<const Span> runs)>;
  // Unmaps those that are mapped. From then on each has its bytes in that store, or with none is blank.
  void vacate(std::span<const Change> changes, const FindImages& images_of);
  // Maps unmapped pages to their stores, or with none to new pages of the card, which have any contents.
  void refill(std::span<const Change> changes, const FindImages& images_of);
  void set_asleep(Address page, bool is_asleep);

  // Maps these runs of pages side by side at `start`, all or none, with gaps for those that are unmapped.
  // Returns how many pages there are.
  size_t map(Address start, std::span<const Span> runs) { return map(pages_, start, runs); }

  // False if the device had access already. Later mappings are open to it; see reopen() for earlier ones.
  bool add_reader(int device);
  void remove_last_reader() { readers_.pop_back(); }
  void reopen();
  void open(Span mapped) { driver_->open(mapped.start, mapped.size, readers_); }

 private:
  void add_addresses(size_t size);
  size_t map(const Table& table, Address start, std::span<const Span> runs);
  void map_all(Table& fresh, std::span<const Image> places);
  void give_up(Page& page);
  void count(const Page& page, int sign);
  Bins& gaps(Zone zone) { return unmapped_.bins(false, zone); }

  CountedDriver& driver_;
  FreeSpace& space_;
  std::vector<int> readers_;  // the pool's own device first
  std::vector<Span> homes_;
  Table pages_;
  size_t capacity_ = 0;
  Bytes bytes_;
  Lane unmapped_;
  uint64_t last_serial_ = 0;
  PageListener listener_ = nullptr;
};

}  // namespace vrampool::core
