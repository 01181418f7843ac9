// Host memory for pinning. Locking huge pages that are already there is much quicker than asking the driver
// for pinned memory. They are a file's pages, because a fork would copy locked private ones, all at once.
#pragma once

#include <map>
#include <mutex>

#include "driver/driver.hpp"

namespace vrampool::core {

class PinnedSlabs {
 public:
  // On huge pages where the system allows them, and all present.
  Address allocate(size_t size);
  bool owns(Address start);
  void free(Address start);

  void before_fork() { mutex_.lock(); }
  // From then on, what a child writes stays its own.
  void after_fork(bool in_child);

 private:
  struct File;
  struct Slab {
    size_t size;
    std::shared_ptr<File> file;  // null if not one descriptor could be had
    size_t offset;
  };

  Slab find_room(size_t size);

  std::mutex mutex_;
  std::map<Address, Slab> slabs_;
  std::weak_ptr<File> common_file_;  // of slabs made since the last fork, with descriptors scarce
};

}  // namespace vrampool::core
