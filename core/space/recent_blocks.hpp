// Freed blocks that stay whole, since programs ask for the same sizes again and again: small ones in a list
// for each size, and the last large one. More large ones would keep holes from merging, which costs memory.
#pragma once

#include <utility>

#include "space/ranges.hpp"

namespace vrampool::core {

class RecentBlocks {
 public:
  // The lists are linked through `previous`, since the blocks never leave the block table.
  Range* take(size_t size, const Lane& lane) {
    if (size > kLargestSmall)
      return large_ && large_->size == size && large_->lane == &lane ? take_large() : nullptr;
    Range*& head = lists_[size / kAlignment];
    if (!head || head->lane != &lane) return nullptr;
    ++vacancies_;
    return std::exchange(head, head->previous);
  }

  // False if the block is large, or the lists are full.
  bool keep_small(Range* block) {
    if (block->size > kLargestSmall || vacancies_ == 0) return false;
    size_t list = block->size / kAlignment;
    block->previous = std::exchange(lists_[list], block);
    used_[list / 64] |= uint64_t{1} << list % 64;
    --vacancies_;
    return true;
  }
  void keep_large(Range* block) { large_ = block; }
  Range* take_large() { return std::exchange(large_, nullptr); }

  template <class PutBack>
  void drain_small(PutBack put_back) {
    for (size_t word = 0; vacancies_ < capacity_; ++word)
      for (uint64_t bits = std::exchange(used_[word], 0); bits; bits &= bits - 1)
        for (Range*& head = lists_[word * 64 + std::countr_zero(bits)]; head; ++vacancies_)
          put_back(std::exchange(head, head->previous));
  }

  // Closed lists keep nothing. They must be empty.
  void close() { vacancies_ = capacity_ = 0; }
  void open() {
    if (capacity_ == 0) vacancies_ = capacity_ = kMostSmall;
  }

 private:
  static constexpr size_t kMostSmall = 128, kLists = kLargestSmall / kAlignment + 1;

  Range* large_ = nullptr;
  size_t vacancies_ = kMostSmall, capacity_ = kMostSmall;
  std::array<uint64_t, kLists / 64 + 1> used_{};  // the lists that may have blocks
  std::array<Range*, kLists> lists_{};
};

}  // namespace vrampool::core
