// The addresses that a call to the GPU is seen to use. They are a hint: some are stale, and kernels also find
// pointers in memory.
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "driver/driver.hpp"
#include "space/ranges.hpp"

namespace vrampool::core {

struct Names {
  Span heeded{kPageSize, UINTPTR_MAX - kPageSize};  // other words are left out
  std::vector<Address> words{};
  // What tells this kernel or graph from others. 0 for a copy or a fill, which touches each byte once.
  uintptr_t kernel = 0;
  bool is_graph = false;
  std::optional<Stream> stream{};  // of a launch, so that it can be timed

  void add(Address word) {
    if (word - heeded.start < heeded.size) words.push_back(word);
  }
  void add_all(std::span<const Address> more) {
    for (Address word : more) add(word);
  }
  // A word at a time, since pointers sit inside structures.
  void scan(const void* bytes, size_t size) {
    Address word;
    for (size_t at = 0; bytes && at + sizeof word <= size; at += sizeof word)
      std::memcpy(&word, static_cast<const char*>(bytes) + at, sizeof word), add(word);
  }
};

}  // namespace vrampool::core
