#include "driver/cuda/host_pages.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "driver/aligned_addresses.hpp"

namespace vrampool::core {
namespace {

constexpr size_t kHugePage = 2 * kMiB;
constexpr size_t kSmallestPage = 4096;
// Of Linux 6.1, which older headers lack. It gives a file huge pages, which few systems do by default.
constexpr int kCollapse = 25;

void touch(Address address) { *reinterpret_cast<volatile char*>(address) = 0; }

// The kernel zeroes each page as it comes, at a rate that one core bounds.
void populate(Address start, size_t size) {
  constexpr size_t kLeastPerThread = 16 * kMiB, kMostThreads = 8;
  std::atomic<Address> next = start;
  auto work = [&] {
    for (Address page; (page = next.fetch_add(kHugePage)) < start + size;) {
      touch(page);
      madvise(as_pointer(page), kHugePage, kCollapse);
      for (size_t offset = 0; offset < kHugePage; offset += kSmallestPage) touch(page + offset);
    }
  };
  size_t threads =
      std::min({size / kLeastPerThread, kMostThreads, size_t{std::thread::hardware_concurrency()}});
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < threads) helpers.emplace_back(work);
  } catch (const std::exception&) {
    // Fewer threads do the same work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

// 0 if the system refuses.
Address map_aligned(int file, size_t size) {
  Address start = reserve_aligned(size, kHugePage);
  if (!start) return 0;
  if (mmap(as_pointer(start), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED)
    return start;
  munmap(as_pointer(start), size);
  return 0;
}

bool can_spare(int descriptor) {
  rlimit files{};
  return getrlimit(RLIMIT_NOFILE, &files) == 0 && static_cast<rlim_t>(descriptor) < files.rlim_cur / 4;
}

}  // namespace

Address HostPages::allocate(size_t size) {
  int file = memfd_create("vrampool pinned", MFD_CLOEXEC);
  Address start = file >= 0 && ftruncate(file, static_cast<off_t>(size)) == 0 ? map_aligned(file, size) : 0;
  if (file >= 0 && (!start || !can_spare(file))) close(std::exchange(file, -1));
  if (!start) throw Error(VRAMPOOL_OUT_OF_MEMORY, "the host is out of memory");
  madvise(as_pointer(start), size, MADV_HUGEPAGE);
  populate(start, size);
  std::lock_guard lock(mutex_);
  slabs_[start] = {size, file};
  return start;
}

bool HostPages::owns(Address start) {
  std::lock_guard lock(mutex_);
  return slabs_.contains(start);
}

void HostPages::free(Address start) {
  std::lock_guard lock(mutex_);
  Slab slab = slabs_.extract(start).mapped();
  munmap(as_pointer(start), slab.size);
  if (slab.file >= 0) close(slab.file);
}

void HostPages::after_fork(bool in_child) {
  for (auto [start, slab] : slabs_) {
    if (!in_child || slab.file < 0) continue;
    mmap(as_pointer(start), slab.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
         slab.file, 0);
    close(slab.file);
  }
  mutex_.unlock();
}

}  // namespace vrampool::core
