// Blocks that other processes use. Such a block is kept from reuse, even once it is freed here.
#pragma once

#include <unordered_map>

#include "space/free_space.hpp"

namespace vrampool::core {

class Loans {
 public:
  bool has(const Range* block) const { return counts_.contains(block); }
  size_t freed_bytes() const { return freed_bytes_; }

  void begin(Range* block) {
    ++counts_[block];
    block->shared = true;
  }

  // The block is freed, and will go to this lane when its last loan ends.
  void keep(Range* block, Lane& lane) {
    --block->lane->blocks;
    ++lane.blocks;
    block->lane = &lane;
    block->state = Range::State::on_loan;
    freed_bytes_ += block->size;
  }

  // True if the block is to be put back now.
  bool end(const Range* block) {
    auto count = counts_.find(block);
    if (count == counts_.end() || --count->second > 0) return false;
    counts_.erase(count);
    if (block->state != Range::State::on_loan) return false;
    freed_bytes_ -= block->size;
    return true;
  }

 private:
  std::unordered_map<const Range*, size_t> counts_;
  size_t freed_bytes_ = 0;
};

}  // namespace vrampool::core
