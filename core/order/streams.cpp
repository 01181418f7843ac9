#include "order/streams.hpp"

#include <atomic>

namespace vrampool::core {

StreamKey key_of_per_thread_stream() {
  static std::atomic<StreamKey> threads = 0;
  thread_local StreamKey key = ++threads | kKeyOfThread;
  return key;
}

}  // namespace vrampool::core
