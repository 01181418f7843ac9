// How callers name streams, and how the pool tells them apart.
#pragma once

#include "driver/driver.hpp"

namespace vrampool::core {

// A stream as a caller names it.
struct StreamRef {
  enum class Life : uint8_t {
    none,      // no stream is named
    own,       // a free on the block's own stream, whatever that is
    finished,  // a free after all work on the block has finished
    passing,   // alive during this call, and until the watch says otherwise
    lasting    // never destroyed
  };
  Stream handle = 0;
  Life life = Life::none;
  int8_t device = -1;  // whose default stream the handle means, if not the current device's

  bool is_named() const { return life >= Life::passing; }
};

constexpr StreamRef kOwnStream{0, StreamRef::Life::own};

// Tells streams apart although handles are recycled. 0 stands for no stream.
using StreamKey = uint64_t;

// A lasting stream's key is its handle, which costs no driver call. Any other's is never a handle.
constexpr StreamKey kKeyOfId = StreamKey{1} << 63;
constexpr StreamKey kKeyOfThread = StreamKey{1} << 62;
// With an owner's number: the host, as that library orders it.
constexpr StreamKey kKeyOfHost = kKeyOfId | kKeyOfThread;
// In a default stream's key, the context lies above the thread's number, which is 0 for the legacy stream.
constexpr int kContextShift = 36;

constexpr bool is_key_of_host(StreamKey key) { return key >= kKeyOfHost; }
// Its handle would mean another stream to a later caller.
constexpr bool is_default_of_other_context(StreamKey key) {
  return (key & kKeyOfHost) == kKeyOfThread && (key ^ kKeyOfThread) >> kContextShift != 0;
}
StreamKey key_of_per_thread_stream();

// Not for a capturing stream. It also makes fences cover the stream's context, or with no stream the
// caller's.
[[gnu::always_inline]] inline StreamKey key_of(StreamRef stream, Driver& driver) {
  if (stream.life == StreamRef::Life::own) return 0;
  if (stream.is_named() && stream.handle > kPerThreadStream)
    return stream.life == StreamRef::Life::lasting ? stream.handle
                                                   : driver.stream_id(stream.handle) | kKeyOfId;
  StreamKey context = driver.notice_context();
  if (!stream.is_named()) return 0;
  if (stream.handle == kPerThreadStream) [[unlikely]]
    return key_of_per_thread_stream() | context << kContextShift;
  return context == 0 ? kLegacyStream : kKeyOfThread | context << kContextShift;
}

inline bool is_capturing(StreamRef stream, Driver& driver) {
  return stream.is_named() && stream.handle > kLegacyStream && driver.is_capturing(stream.handle);
}

// Whether an event on the stream, or a wait for it, would land in a capture. Needs a DeviceScope.
inline bool meets_capture(Stream stream, Driver& driver) {
  return stream <= kLegacyStream ? driver.blocking_stream_is_capturing() : driver.is_capturing(stream);
}

// A stream as one pool sees it.
struct Sighting {
  StreamKey key = 0;  // 0 if the stream is none that this pool can order by
  bool is_capturing = false;
  int device = -1;  // of a default stream

  bool takes_events() const { return key && !is_capturing && !is_default_of_other_context(key); }
};

}  // namespace vrampool::core
