#include "neighbours/turn.hpp"

#include <sys/file.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <thread>

#include "neighbours/protocol.hpp"

namespace vrampool::core {
namespace {

using Clock = std::chrono::steady_clock;

// Its holder may itself be waiting out a neighbour's silence.
constexpr auto kHolderStall = 2 * kSilence;
constexpr std::chrono::minutes kLongestWait(1);

struct Known {
  std::weak_ptr<Turn> turn;
  int64_t given_up_at = -1;  // the sign of a holder that was not worth waiting for
};
std::mutex mutex;
auto& known = *new std::map<std::string, Known>;

int64_t last_sign(int file) {
  int64_t sign = 0;
  return pread(file, &sign, sizeof sign, 0) < 0 ? 0 : sign;
}

}  // namespace

std::shared_ptr<Turn> Turn::take(const Folder& folder, const std::string& card) {
  Descriptor file = folder.open_file(card + ".turn");
  Clock::time_point began = Clock::now(), last_progress = began;
  for (int64_t seen = 0;; std::this_thread::sleep_for(Milliseconds(1))) {
    std::lock_guard lock(mutex);
    Known& entry = known[card];
    if (std::shared_ptr<Turn> ours = entry.turn.lock()) return ours;
    if (flock(file, LOCK_EX | LOCK_NB) == 0) {
      auto turn = std::make_shared<Turn>(std::move(file));
      turn->show_progress();
      entry.turn = turn;
      return turn;
    }
    if (errno != EWOULDBLOCK) return nullptr;
    Clock::time_point now = Clock::now();
    if (int64_t sign = last_sign(file); std::exchange(seen, sign) != sign) last_progress = now;
    if (seen == entry.given_up_at || now - last_progress > kHolderStall || now - began > kLongestWait) {
      entry.given_up_at = seen;
      return nullptr;
    }
  }
}

// Closing would not do if a child had been forked before the descriptor was known.
Turn::~Turn() { flock(file_, LOCK_UN); }

void Turn::show_progress() const {
  int64_t sign = Clock::now().time_since_epoch().count();
  // On a full disk the others only stop waiting sooner.
  [[maybe_unused]] ssize_t written = pwrite(file_, &sign, sizeof sign, 0);
}

}  // namespace vrampool::core
