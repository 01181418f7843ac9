// Keeps a block from reuse while another process may use it.
#pragma once

#include <sys/random.h>

#include "process/process.hpp"
#include "sharing/wire.hpp"

namespace vrampool::core {

class Loan {
 public:
  // Random, so that a ticket for one block tells nothing of another's.
  static LoanTag fresh_tag() {
    LoanTag tag;
    checked(static_cast<int>(getrandom(&tag, sizeof tag, 0)), "getrandom");
    return tag;
  }

  // Of the live block at this address.
  static std::optional<Loan> begin(Pool& pool, Address inside) {
    Work work{inside};  // once it is lent, it stays where it is
    auto lent = pool.begin_loan(inside, fresh_tag());
    return lent ? std::optional(Loan(pool, lent->first, lent->second)) : std::nullopt;
  }
  // None if the block has been freed, and all its loans have ended.
  static std::optional<Loan> resume(Pool& pool, LoanTag tag) {
    std::optional<Block> block = pool.resume_loan(tag, true);
    if (!block && (block = pool.block_tagged(tag)))
      block = (Work{block->start}, pool.resume_loan(tag, false));
    return block ? std::optional(Loan(pool, *block, tag)) : std::nullopt;
  }

  // Another, which ends by itself when the block is freed.
  Loan loose() const { return pool_->count_loose_loan(tag, 1), Loan(*pool_, block, tag, true); }

  Loan(Loan&& other) noexcept
      : block(other.block),
        tag(other.tag),
        pool_(std::exchange(other.pool_, nullptr)),
        is_loose_(other.is_loose_) {}
  ~Loan() {
    if (!pool_ || process.is_forked()) return;
    is_loose_ ? pool_->count_loose_loan(tag, -1) : pool_->end_loan(block.start);
  }

  Pool& pool() const { return *pool_; }
  bool covers(Address start, size_t size) const {
    return start - block.start < block.size && size <= block.size - (start - block.start);
  }

  const Block block;
  const LoanTag tag;

 private:
  Loan(Pool& pool, Block lent, LoanTag its_tag, bool is_loose = false)
      : block(lent), tag(its_tag), pool_(&pool), is_loose_(is_loose) {}

  Pool* pool_;
  bool is_loose_;
};

}  // namespace vrampool::core
