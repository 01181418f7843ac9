// Finds a block by its address. Chained through the blocks themselves, so it costs 8 to 16 bytes a block.
#pragma once

#include <map>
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

  // From any address in it.
  Range* holding(Address address) {
    if (Range* block = find(address)) return block;
    hints_.resize(buckets_.size());
    Range*& hint = hints_[bucket_of(address)];
    if (hint && address - hint->start < hint->size && find(hint->start) == hint) return hint;
    for (const Index& index : in_order())
      if (auto next = index.upper_bound(address); next != index.begin() && address < (--next)->second->end())
        return hint = next->second;
    return nullptr;
  }
  const std::map<Address, Range*>& large_in_order() { return in_order()[0]; }

  // After this, one insert() can't fail.
  void prepare() {
    if (count_ >= buckets_.size()) [[unlikely]]
      grow();
  }

  void insert(Range* block) {
    link(block);
    ++count_;
    if (changes_left_ > 0) [[unlikely]]
      add_in_order(block);
  }

  void remove(Range* block) {
    Range** link = &buckets_[bucket_of(block->start)];
    while (*link != block) link = &(*link)->next;
    *link = block->next;
    --count_;
    if (changes_left_ > 0) [[unlikely]]
      in_order_[block->size <= kLargestSmall].erase(block->start);
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (Range* block : buckets_)
      for (; block; block = block->next) visit(block);
  }

 private:
  static constexpr int kFirstBits = 10;
  using Index = std::map<Address, Range*>;

  const std::array<Index, 2>& in_order() {
    if (changes_left_ == 0) {
      std::array<Index, 2> fresh;
      for_each([&](Range* block) { fresh[block->size <= kLargestSmall].emplace(block->start, block); });
      in_order_ = std::move(fresh);
    }
    changes_left_ = 2 * buckets_.size();
    return in_order_;
  }

  size_t bucket_of(Address start) const { return start / kAlignment * 0x9E3779B97F4A7C15 >> shift_; }
  void link(Range* block) { block->next = std::exchange(buckets_[bucket_of(block->start)], block); }

  [[gnu::noinline]] void grow() {
    std::vector<Range*> old = std::exchange(buckets_, std::vector<Range*>(buckets_.size() * 2));
    --shift_;
    for (Range* block : old)
      while (block) link(std::exchange(block, block->next));
  }

  [[gnu::noinline]] void add_in_order(Range* block) noexcept {
    try {
      in_order_[block->size <= kLargestSmall].emplace(block->start, block);
    } catch (const std::bad_alloc&) {
      changes_left_ = 1;
    }
    if (--changes_left_ == 0) in_order_ = {};
  }

  std::vector<Range*> buckets_ = std::vector<Range*>(1 << kFirstBits);
  int shift_ = 64 - kFirstBits;
  size_t count_ = 0;
  // Most programs never ask by an inner address. So this index lapses once keeping it has cost more, since
  // the last question, than making it again would.
  std::array<Index, 2> in_order_;  // of large blocks, and of small ones
  size_t changes_left_ = 0;
  // Earlier answers, since a loop asks the same again. A Range outlives its block, so a stale one is
  // harmless.
  std::vector<Range*> hints_;
};

}  // namespace vrampool::core
