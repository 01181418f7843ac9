#include "driver/simulated/simulated_card.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <random>

#include "base/sizes.hpp"

namespace vrampool::core {
namespace {

constexpr size_t kSeats = 256;
constexpr uint64_t kMagic = 0x647261636c6f6f70;

// A process locks two bytes for its seat, and the system unlocks them however it ends. The first makes the
// seat its own. The second comes once it has wiped the last owner's count, and makes the seat count.
flock lock_on(size_t seat, bool counts) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = static_cast<off_t>(2 * seat + counts);
  lock.l_len = 1;
  return lock;
}

bool try_lock(int file, flock lock) { return fcntl(file, F_SETLK, &lock) == 0; }
bool is_locked(int file, flock lock) { return fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK; }

uint64_t random_id() {
  std::random_device random;
  return uint64_t{random()} << 32 | random() | 1;
}

std::string uuid_of(uint64_t id) { return "SIM-" + format_address(id).substr(2); }

uint64_t first_to_set(std::atomic<uint64_t>& word, uint64_t value) {
  uint64_t found = 0;
  return word.compare_exchange_strong(found, value) ? value : found;
}

}  // namespace

struct SimulatedCard::Books {
  std::atomic<uint64_t> magic, id, total, used[kSeats];
};

SimulatedCard::SimulatedCard(size_t total) : total_(total), uuid_(uuid_of(random_id())) {}

SimulatedCard::~SimulatedCard() {
  if (books_) munmap(books_, sizeof(Books));
  if (file_ >= 0) close(file_);
}

// It delegates, so the destructor cleans up after a refusal.
SimulatedCard::SimulatedCard(size_t total, const std::string& path) : SimulatedCard(total) {
  if (path.empty()) return;
  auto require = [&](bool condition, const char* cause = nullptr) {
    if (condition) return;
    std::string why = cause ? cause : std::strerror(errno);
    refuse("VRAMPOOL_SIMULATED_CARDS: can't use " + in_quotes(path) + ": " + why);
  };
  constexpr const char* kForeign = "it is some other file. Name one that does not exist yet";
  struct stat facts{};
  file_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  require(file_ >= 0 && fstat(file_, &facts) == 0);
  require(S_ISREG(facts.st_mode) && (facts.st_size == 0 || facts.st_size == sizeof(Books)), kForeign);
  require(ftruncate(file_, sizeof(Books)) == 0);
  void* mapped = mmap(nullptr, sizeof(Books), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  require(mapped != MAP_FAILED);
  books_ = static_cast<Books*>(mapped);
  require(first_to_set(books_->magic, kMagic) == kMagic, kForeign);
  uuid_ = uuid_of(first_to_set(books_->id, random_id()));
  total_ = first_to_set(books_->total, total_);

  while (seat_ < kSeats && !try_lock(file_, lock_on(seat_, false))) ++seat_;
  require(seat_ < kSeats, "256 processes use it already, or its file system has no locks");
  set_own(0);
  require(try_lock(file_, lock_on(seat_, true)));
}

size_t SimulatedCard::used() const {
  size_t bytes = own_;
  for (size_t seat = 0; books_ && seat < kSeats; ++seat)
    if (size_t theirs = books_->used[seat];
        theirs > 0 && seat != seat_ && is_locked(file_, lock_on(seat, true)))
      bytes += theirs;
  return bytes;
}

void SimulatedCard::set_own(size_t bytes) {
  own_ = bytes;
  if (books_) books_->used[seat_] = bytes;
}

DeviceMemory SimulatedCard::memory() const { return {total_ - std::min(total_, used()), total_}; }

// Of two that take the last bytes together, at least one sees the other, and steps back.
bool SimulatedCard::take(size_t bytes) {
  while (bytes <= memory().free) {
    set_own(own_ + bytes);
    if (used() <= total_) return true;
    give_back(bytes);
  }
  return false;
}

void SimulatedCard::give_back(size_t bytes) { set_own(own_ - bytes); }

}  // namespace vrampool::core
