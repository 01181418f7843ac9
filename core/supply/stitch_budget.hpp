// Weighs stitching against growing. Stitching saves memory, but is worth its time only if the aliases are
// used again. So each page that it maps is a debt, which the program's requests pay off. Sizes that never
// repeat soon pass the credit. From then on the pool pays by growing, a little at a time, until it seldom
// stitches.
#pragma once

#include <algorithm>
#include <utility>

#include "space/ranges.hpp"

namespace vrampool::core {

class StitchBudget {
 public:
  void note_mapped(size_t pages) { debt_ += pages * kPageSize; }
  void update(uint64_t bytes_requested_so_far, size_t reserved) {
    uint64_t requested = bytes_requested_so_far - std::exchange(bytes_requested_, bytes_requested_so_far);
    pay(requested / (is_overdrawn_ ? kRequestedPerByteOverdrawn : kRequestedPerByte));
    credit_ = std::max(kLeastCredit, kCreditPerByte * reserved);
    is_overdrawn_ |= debt_ > credit_;
  }
  bool is_overdrawn() const { return is_overdrawn_; }
  bool prefers_growing(size_t bytes) const { return debt_ > credit_ + kPaidPerByteGrown * bytes; }
  void note_growth(size_t bytes) { pay(kPaidPerByteGrown * bytes); }
  // Whoever trims wants a lean pool, and a smaller one could not pay an old debt.
  void forgive() { pay(debt_); }

 private:
  // Loops over several streams run up twice their pool before their aliases serve again.
  static constexpr uint64_t kCreditPerByte = 3;
  static constexpr uint64_t kLeastCredit = 1024 * kPageSize;  // some 30 ms
  // The first lets stitching take about as long as writing each block once.
  static constexpr uint64_t kRequestedPerByte = 32, kRequestedPerByteOverdrawn = 256;
  static constexpr uint64_t kPaidPerByteGrown = 3;

  void pay(uint64_t amount) {
    debt_ -= std::min(debt_, amount);
    is_overdrawn_ &= debt_ > 0;
  }

  uint64_t debt_ = 0, credit_ = 0;  // in bytes, with a page of any size counted as a smallest one
  uint64_t bytes_requested_ = 0;
  bool is_overdrawn_ = false;
};

}  // namespace vrampool::core
