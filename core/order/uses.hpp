// The streams that use a block beside its own, and the freed blocks that wait for just those streams.
// An event can't be recorded on a stream that may have died, or that is another thread's. Then a freed block
// waits until some call names that stream again, or until a fence has finished.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "order/captures.hpp"
#include "space/free_space.hpp"

namespace vrampool::core {

// A stream, as a call that names it may use it.
struct Use {
  struct Id {
    StreamKey key;
    int device;  // each has default streams of its own; -1 for any other stream
    auto operator<=>(const Id&) const = default;
  };
  Id id;
  Stream handle;
  bool outlasts_block;
};

using SharedEvents = std::vector<std::shared_ptr<const OwnedEvent>>;

// Runs under the pool's lock. Whatever records or asks about an event needs a DeviceScope.
class Uses {
 public:
  using PutBack = std::function<void(Range* block)>;

  Uses(Driver& driver, Captures& captures) : driver_(driver), captures_(captures) {}

  // False if the block has too many streams to list: a long-lived one may see no end of them.
  bool add(const Range* block, const Use& use);
  void forget(const Range* block) { of_live_.erase(block); }
  void forget_handle(std::optional<Stream> stream);
  bool has_any(const Range* block) const { return of_live_.contains(block); }

  // The block is being freed, and waits for its streams. If this throws, nothing has changed.
  void keep(Range* block, Epoch now);
  // For a stream that the present call names. Never throws: the blocks can still wait for a fence.
  void mark(const Use& use) noexcept;
  bool wants_mark(Use::Id id) const;

  size_t bytes() const { return bytes_; }
  size_t bytes_for(const Lane& lane) const;
  bool has_unfenced(Epoch now) const { return bytes_ > 0 && last_free_ == now; }
  // Asking after events costs driver calls, so it is put off until the blocks have doubled.
  bool is_due() const { return count_ >= due_at_; }

  // Each hands blocks over. The first: those whose streams have finished.
  void release_finished(const PutBack& put_back);
  // Those freed in or before an epoch.
  void release_up_to(Epoch epoch, const PutBack& put_back);
  // The lane's oldest blocks, to this many bytes if there are, once `await` has been given their events.
  // Without `put_back`, they stay. False if there is none whose streams are all marked.
  bool release_after(const Lane& lane, size_t bytes, const std::function<void(SharedEvents)>& await,
                     const PutBack& put_back);

 private:
  static constexpr size_t kFirstDue = 32, kMostStreams = 1024;

  // Frees are numbered, and an event covers every free before it.
  using Serial = uint64_t;
  struct Marker {
    Serial serial;
    std::shared_ptr<const OwnedEvent> event;
  };
  struct Progress {
    Serial finished, wanted;
    std::deque<Marker> markers{};
    Serial marked() const { return markers.empty() ? finished : markers.back().serial; }
  };
  struct Freed {
    Range* block;
    Serial serial;
    Epoch epoch;
  };
  // Blocks of one lane that wait for the same streams finish in order.
  struct Group {
    StreamKey lane;
    std::vector<Use::Id> streams;
    auto operator<=>(const Group&) const = default;
  };

  template <class Reached>
  Serial least(const Group& group, Reached reached) const;
  template <class Ready>
  void release_while(std::deque<Freed>& blocks, Ready ready, const PutBack& put_back);
  void tidy();

  Driver& driver_;
  Captures& captures_;
  std::unordered_map<const Range*, std::vector<Use>> of_live_;
  std::map<Use::Id, Progress> streams_;  // one that is missing holds nothing back
  std::map<Group, std::deque<Freed>> groups_;
  Serial serial_ = 0;
  Epoch last_free_ = 0;
  size_t bytes_ = 0, count_ = 0, due_at_ = kFirstDue;
};

}  // namespace vrampool::core
