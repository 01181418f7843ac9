// One shortage on one card, from the end of the process that is short.
#pragma once

#include <atomic>

#include "neighbours/choice.hpp"
#include "neighbours/holders.hpp"
#include "neighbours/turn.hpp"
#include "pool/appeal.hpp"

namespace vrampool::core {

class CardAppeal final : public Appeal {
 public:
  explicit CardAppeal(int device) : device_(device) { ++under_way_; }
  ~CardAppeal() override;

  // Such a process makes no call to the GPU, but it is not idle.
  static bool is_any_under_way() { return under_way_ > 0; }

  bool make_room(size_t bytes, Favour dearest) override;
  void take_turn() override;
  bool may_help_later() const override;
  std::string holders() const override { return describe_holders(neighbours_, silent_, unwilling_); }

 private:
  bool open_folder();
  void look();
  std::vector<Choice> choose_for(size_t missing) const;
  bool ask(size_t bytes);
  void await(size_t bytes);
  size_t free_bytes() const;

  static inline std::atomic<int> under_way_ = 0;

  const int device_;
  Favour dearest_ = Favour::unused_memory;
  std::optional<Folder> folder_;
  std::string card_;
  std::vector<Neighbour> neighbours_;
  std::vector<Call> silent_, calls_;
  Refusals unwilling_;
  std::shared_ptr<Turn> turn_;
  size_t rounds_ = 0, wanted_ = 0;
  bool has_waited_for_turn_ = false, has_seen_room_ = false;
};

}  // namespace vrampool::core
