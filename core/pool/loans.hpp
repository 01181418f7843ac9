// Blocks that other processes or other hardware use. Such a block stays on the card. One that is on loan is
// also kept from reuse, even once it is freed here.
#pragma once

#include <atomic>
#include <unordered_map>

#include "space/free_space.hpp"

namespace vrampool::core {

// Names a block from its first loan until it is put back, so never a later block at the same address.
using LoanTag = uint64_t;

class Loans {
 public:
  // Hears what borrowers have given back, and waits a bounded time for them to unmap released pages. It runs
  // outside the pool's lock.
  using Settle = void (*)();
  std::atomic<Settle> settle = +[] {};

  bool has(const Range* block) const {
    auto found = entries_.find(block);
    return found != entries_.end() && found->second.count > 0;
  }
  size_t freed_bytes() const { return freed_bytes_; }

  // Null if it may move.
  const char* reason_to_stay(const Range* block) const {
    auto found = entries_.find(block);
    return found == entries_.end() ? nullptr : found->second.reason_to_stay();
  }
  bool holds_on_card(const Range* block) const { return reason_to_stay(block); }
  // Visits each block that can't move, and the reason.
  template <class Visit>
  void for_each_held(Visit visit) const {
    for (const auto& [tag, block] : tagged_)
      if (const char* reason = reason_to_stay(block)) visit(block, reason);
  }

  // With each of these three, a block that has a tag keeps it.
  LoanTag begin(Range* block, LoanTag tag) {
    Entry& entry = entry_of(block, tag);
    return ++entry.count, entry.tag;
  }
  // Until it is freed.
  void keep_on_card(Range* block, LoanTag tag, const char* reason) { entry_of(block, tag).exposure = reason; }
  LoanTag tag_of(Range* block, LoanTag tag) { return entry_of(block, tag).tag; }

  void count_loose(LoanTag tag, int step) {
    if (const Range* block = tagged(tag)) entries_.at(block).loose += step;
  }

  const Range* tagged(LoanTag tag) const {
    auto found = tagged_.find(tag);
    return found == tagged_.end() ? nullptr : found->second;
  }

  void resume(const Range* block) { ++entries_.at(block).count; }

  // Must hear of the free of every block that was ever lent. True if the block is to be kept.
  bool outlasts_free(const Range* block) {
    if (has(block)) return true;
    forget(block);
    return false;
  }

  // The block is freed, and will go to this lane when its last loan ends.
  void keep(Range* block, Lane& lane) {
    redirect(block, lane);
    block->state = Range::State::on_loan;
    freed_bytes_ += block->size;
  }
  static void redirect(Range* block, Lane& lane) {
    --block->lane->blocks;
    ++lane.blocks;
    block->lane = &lane;
  }

  // True if the block is to be put back now.
  bool end(const Range* block) {
    auto found = entries_.find(block);
    if (found == entries_.end() || --found->second.count > 0) return false;
    if (block->state != Range::State::on_loan) return false;
    forget(block);
    freed_bytes_ -= block->size;
    return true;
  }

 private:
  struct Entry {
    LoanTag tag;
    size_t count = 0;
    int loose = 0;  // loans that do not outlast the free
    const char* exposure = nullptr;

    const char* reason_to_stay() const {
      return exposure || count + loose == 0 ? exposure : "another process";
    }
  };

  Entry& entry_of(Range* block, LoanTag tag) {
    if (!entries_.contains(block)) tagged_.emplace(tag, block);
    block->users = std::max(block->users, Range::Users::known);  // so that its free is heard of
    return entries_.try_emplace(block, Entry{tag}).first->second;
  }

  void forget(const Range* block) {
    if (auto entry = entries_.extract(block)) tagged_.erase(entry.mapped().tag);
  }

  std::unordered_map<const Range*, Entry> entries_;
  std::unordered_map<LoanTag, Range*> tagged_;
  size_t freed_bytes_ = 0;
};

}  // namespace vrampool::core
