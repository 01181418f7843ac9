// The allocations that went through the hooks: those that the pool served, and those that are outside it.
#pragma once

#include <map>

#include "intercept/askers.hpp"
#include "intercept/watch.hpp"

namespace vrampool::core::watch {

struct Allocation {
  enum class Source { driver, pool, pool_in_stream_order };

  Address start;
  size_t size;
  Kind kind;
  int device;
  Asker* asker;
  CUcontext context;  // whose end frees it, if any does
  Source source = Source::driver;
};

struct Gauge {
  size_t now = 0, peak = 0;
  void move(ptrdiff_t bytes) { peak = std::max(peak, now += static_cast<size_t>(bytes)); }
};

class Books {
 public:
  void add(const Allocation& allocation);
  // Before the driver hears of a free, since another thread may then get the address.
  std::optional<Allocation> take(Address start);
  std::vector<Allocation> take_all_of(CUcontext context);
  std::optional<Allocation> pooled_at(Address inside);

  // For memory that has no address.
  void count(const Allocation& allocation, int sign);
  std::vector<Outside> outside(Kind kind, int device);

  struct Pooled {
    Gauge all, in_stream_order;
  };
  Pooled pooled(int device);
  void reset_stream_ordered_peak(int device);

 private:
  void move(const Allocation& allocation, int sign);

  SpinLock lock_;
  std::map<Address, Allocation> live_;
  std::map<std::tuple<Kind, int, const Asker*>, Gauge> outside_;
  Pooled pooled_[Process::kMostDevices];
};

extern Books& books;

// Of a pooled allocation that has been taken off the books.
void give_to_pool(const Allocation& allocation, StreamRef stream);

int device_of(Stream stream);
// None if it is no device's default pool.
std::optional<int> device_with_default(CUmemoryPool pool);

// Another handle to a page that is mapped here, if it is one that is counted.
void note_retained_page(CUmemGenericAllocationHandle handle, Address inside);

}  // namespace vrampool::core::watch
