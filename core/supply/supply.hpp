// Where a pool's memory comes from and goes back to: mapped pages, or plain slabs.
#pragma once

#include "driver/driver.hpp"
#include "space/free_space.hpp"
#include "supply/page_sizes.hpp"
#include "supply/stitch_budget.hpp"

namespace vrampool::core {

// How far a request may go.
struct Means {
  std::function<size_t()> room;   // the most that the pool may grow by. Without it, the driver is not called
  std::function<Epoch()> settle;  // makes clean what has finished, with no wait, and tells the epoch
  size_t floor;
  size_t overflow = 0;  // that the pool may have
  bool is_last_try = false;
  bool adds_blank_pages = false;  // which have no memory yet. The room is then for those
};

struct Need {
  size_t size;
  bool for_small_blocks;  // a page of them
  Lane& lane;             // taken from, beside the clean lane
  const PageSizes& sizes;
  StitchBudget& budget;
  Zone zone;  // the coarsest whose pages the block should pin
  const Means& means;
  size_t room;
  size_t high_water;  // of bytes in use, with this block
  bool is_peak;       // this block raises that
  bool may_borrow;    // large pages, though its zone is the fine one
  bool is_settled;    // as much as the pool holds has been asked for since the last peak
};

// A page as another process would map it.
struct PageRef {
  Address start;  // where it lies under the block that was asked about
  size_t size;
  uint64_t serial;  // no other page of this pool ever has it
};

// Hears, under the pool's lock, that a page which pages_under() has named is going back to the driver.
using PageListener = void (*)(int device, uint64_t serial) noexcept;

// Calls that reach the driver need a DeviceScope.
class Supply {
 public:
  virtual ~Supply() = default;

  // The least growth that the device, and not a limit, has refused since this was cleared. Or 0.
  size_t refused = 0;

  // On the card, and off it but awake.
  virtual size_t reserved() const = 0;
  virtual size_t overflow() const { return 0; }
  // From the holes that there are, with no driver call. Null if there is none.
  virtual Range* reuse(const Need& need) = 0;
  // With the driver's help. Null if neither the room nor the device allows it.
  virtual Range* obtain(const Need& need) = 0;
  // Adds at least this much clean memory. False if neither the room nor the device allows it.
  virtual bool grow(size_t bytes, size_t room) = 0;
  // Gives clean memory back until at most `target` bytes are reserved, but never fewer than `floor`.
  virtual void shrink(size_t target, size_t floor) = 0;
  // Bytes that could go back now, but only with a wait for all of the device's work.
  virtual size_t freeable_with_wait(size_t /*floor*/) { return 0; }

  // The rest matters only where there are aliases and per-page access.
  virtual void take_apart(Range*, Lane&, Epoch) {}
  virtual bool wants_tidying() const { return false; }
  virtual void tidy(Epoch /*finished*/, Epoch /*now*/, bool /*graphs_hold_memory*/) {}
  virtual void open_to(int /*device*/) {}
  // Those that hold these bytes of a live block, in order. They stay as they are while the block lives.
  virtual std::vector<PageRef> pages_under(Address /*start*/, size_t /*size*/, PageListener) { return {}; }

 protected:
  bool unless_refused(size_t bytes, bool was_granted) {
    if (!was_granted && (refused == 0 || bytes < refused)) refused = bytes;
    return was_granted;
  }
};

}  // namespace vrampool::core
