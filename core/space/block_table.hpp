// Finds a block by its address. Chained through the blocks themselves, so it costs 8 to 16 bytes a block.
#pragma once

#include <utility>

#include "space/ranges.hpp"

namespace vrampool::core {

class BlockTable {
 public:
  Range* find(Address start) const {
    Range* block = buckets_[bucket_of(start)];
    while (block && block->start != start) block = block->next;
    return block;
  }

  // After this, one insert() can't fail.
  void prepare() {
    if (count_ >= buckets_.size()) [[unlikely]]
      grow();
  }

  void insert(Range* block) {
    link(block);
    ++count_;
  }

  void remove(Range* block) {
    Range** link = &buckets_[bucket_of(block->start)];
    while (*link != block) link = &(*link)->next;
    *link = block->next;
    --count_;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (Range* block : buckets_)
      for (; block; block = block->next) visit(block);
  }

 private:
  static constexpr int kFirstBits = 10;

  size_t bucket_of(Address start) const { return start / kAlignment * 0x9E3779B97F4A7C15 >> shift_; }
  void link(Range* block) { block->next = std::exchange(buckets_[bucket_of(block->start)], block); }

  [[gnu::noinline]] void grow() {
    std::vector<Range*> old = std::exchange(buckets_, std::vector<Range*>(buckets_.size() * 2));
    --shift_;
    for (Range* block : old)
      while (block) link(std::exchange(block, block->next));
  }

  std::vector<Range*> buckets_ = std::vector<Range*>(1 << kFirstBits);
  int shift_ = 64 - kFirstBits;
  size_t count_ = 0;
};

}  // namespace vrampool::core
