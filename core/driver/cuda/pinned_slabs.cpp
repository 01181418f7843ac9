#include "driver/cuda/pinned_slabs.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/parallel.hpp"
#include "driver/aligned_addresses.hpp"

namespace vrampool::core {
namespace {

constexpr size_t kHugePage = 2 * kMiB;
constexpr size_t kSmallestPage = 4096;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
// Of Linux 6.1, which older headers lack. It gives a file huge pages, which few systems do by default.
constexpr int kCollapse = 25;

void touch(Address address) { *reinterpret_cast<volatile char*>(address) = 0; }

// The kernel zeroes each page as it comes, at a rate that one core bounds.
void populate(Address start, size_t size) {
  constexpr size_t kLeastPerThread = 16 * kMiB, kMostThreads = 8;
  size_t threads =
      std::min({size / kLeastPerThread, kMostThreads, size_t{std::thread::hardware_concurrency()}});
  in_parallel(round_up(size, kHugePage) / kHugePage, threads, [&](size_t index) {
    Address page = start + index * kHugePage;
    touch(page);
    madvise(as_pointer(page), kHugePage, kCollapse);
    for (size_t offset = 0; offset < kHugePage; offset += kSmallestPage) touch(page + offset);
  });
}

// 0 if the system refuses. With no file, the kernel makes one of its own.
Address map_aligned(int file, size_t offset, size_t size) {
  Address start = reserve_aligned(size, kHugePage);
  if (!start) return 0;
  int flags = MAP_SHARED | MAP_FIXED | (file < 0 ? MAP_ANONYMOUS : 0);
  if (mmap(as_pointer(start), size, kReadWrite, flags, file, static_cast<off_t>(offset)) != MAP_FAILED)
    return start;
  munmap(as_pointer(start), size);
  return 0;
}

bool replace_with_copy(Address start, size_t size) {
  void* copy = mmap(nullptr, size, kReadWrite, kEmptyMapping, -1, 0);
  if (copy == MAP_FAILED) return false;
  std::memcpy(copy, as_pointer(start), size);
  return mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, as_pointer(start)) != MAP_FAILED;
}

// Large slabs are few, and cost the most where a fork keeps them in the common file.
bool can_spare(int descriptor, size_t slab) {
  constexpr size_t kLarge = 16 * kMiB;
  rlimit files{};
  return getrlimit(RLIMIT_NOFILE, &files) == 0 &&
         static_cast<rlim_t>(descriptor) < files.rlim_cur / 4 * (slab < kLarge ? 1 : 3);
}

}  // namespace

struct PinnedSlabs::File {
  int descriptor = memfd_create("vrampool pinned", MFD_CLOEXEC);
  size_t size = 0;
  bool is_inherited = false;  // a child may read any part, so its pages go only with its last slab
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }
};

// A file of its own is better where it can be had, since that goes with the slab even after a fork.
auto PinnedSlabs::find_room(size_t size) -> Slab {
  auto file = std::make_shared<File>();
  if (file->descriptor < 0 || !can_spare(file->descriptor, size)) {
    if (auto common = common_file_.lock())
      file = common;
    else if (file->descriptor >= 0)
      common_file_ = file;
    else
      return {size, nullptr, 0};
  }
  if (ftruncate(file->descriptor, static_cast<off_t>(file->size + size)))
    throw Error(VRAMPOOL_OUT_OF_MEMORY, "the host is out of memory");
  return {size, file, std::exchange(file->size, file->size + size)};
}

Address PinnedSlabs::allocate(size_t size) {
  std::unique_lock lock(mutex_);
  Slab slab = find_room(size);
  Address start = map_aligned(slab.file ? slab.file->descriptor : -1, slab.offset, size);
  if (!start) throw Error(VRAMPOOL_OUT_OF_MEMORY, "the host is out of memory");
  slabs_[start] = std::move(slab);
  lock.unlock();
  madvise(as_pointer(start), size, MADV_HUGEPAGE);
  populate(start, size);
  return start;
}

bool PinnedSlabs::owns(Address start) {
  std::lock_guard lock(mutex_);
  return slabs_.contains(start);
}

void PinnedSlabs::free(Address start) {
  std::lock_guard lock(mutex_);
  Slab slab = slabs_.extract(start).mapped();
  munmap(as_pointer(start), slab.size);
  if (slab.file.use_count() > 1 && !slab.file->is_inherited)
    fallocate(slab.file->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(slab.offset), static_cast<off_t>(slab.size));
}

void PinnedSlabs::after_fork(bool in_child) {
  if (auto common = std::exchange(common_file_, {}).lock()) common->is_inherited = true;
  for (auto& [start, slab] : slabs_) {
    if (!in_child) break;
    std::shared_ptr<File> file = std::move(slab.file);
    bool is_private =
        file ? mmap(as_pointer(start), slab.size, kReadWrite, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
                    file->descriptor, static_cast<off_t>(slab.offset)) != MAP_FAILED
             : replace_with_copy(start, slab.size);
    // A fault in the child is better than a wrong byte in the parent.
    if (!is_private) mprotect(as_pointer(start), slab.size, PROT_READ);
  }
  mutex_.unlock();
}

}  // namespace vrampool::core
