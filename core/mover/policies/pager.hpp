// Brings blocks to the card as they are made and used. With overflow, others make way for them. Whatever
// can't come soon is used where it lies.
#pragma once

#include <bitset>

#include "mover/policies/forecast.hpp"
#include "mover/policies/names.hpp"
#include "mover/policies/sleeper.hpp"

namespace vrampool::core {

class Pager final : public Keeper {
 public:
  Pager(Residency& residency, Sleeper& sleeper) : residency_(residency), sleeper_(sleeper) {}

  // For a call that is inside the gate, and has queued nothing yet. `name` adds to the Names that it is
  // given. It throws only if the call would fault.
  template <class Name>
  void prepare_for(Name name) {
    if (residency_.has_any_to_heed()) [[unlikely]]
      prepare(std::ref(name));
  }
  // `insists`: however lately fetching has been of no use.
  void prepare(const std::function<void(Names&)>& name, bool insists = false);

  void as_work(const std::function<void()>& action) override;
  bool admit(Pool& pool, Range& block) override;
  void release_spare_host_pages() noexcept override;
  bool is_needed_for_work() const override { return residency_.has_any_to_heed(); }

  // Runs under the pools' locks, when one first overflows.
  void (*warn)(const std::string& text) = nullptr;

 private:
  // What a call names.
  struct Named {
    Blocks blocks;
    PageList of_graphs;
  };
  // When fetching last brought nothing. It is tried again once less is in use, or after a while.
  struct Setback {
    Clock::time_point until{};
    size_t in_use = 0;
  };

  Named find(const Mover& mover, const Names& names) const;
  PageList worth_fetching(const Mover& mover, const Named& named,
                          const std::function<size_t(Pool&)>& room_of) const;
  void fetch(const Names& names);
  void wake_named(const Names& names);
  bool reach_soon(Standstill& standstill);
  void make_room(Mover& mover, const PageList& wanted, bool may_evict, const PageList& spared = {});
  PageList coldest(const Mover& mover, Pool& pool, size_t bytes, const PageList& spared) const;
  void warn_of_overflow(const Mover& mover);

  Residency& residency_;
  Sleeper& sleeper_;

  // Under the pools' locks.
  Forecast forecast_;
  Setback setbacks_[2];  // of copies, and of kernels
  std::bitset<environment::kMostDevices> has_warned_;

  // Under the residency's turn.
  std::optional<Fences> stuck_;  // work that outlasted a wait
  Clock::duration patience_{};
  Clock::time_point impatient_until_{};
};

// For the length of a call that queues GPU work.
class WorkScope {
 public:
  WorkScope(Residency& residency, Sleeper& sleeper) : gate_(residency.gate) {
    if (!gate_.try_enter()) [[unlikely]]
      sleeper.enter_gate();
  }
  WorkScope(Residency& residency, std::adopt_lock_t) : gate_(residency.gate) {}  // which has entered
  WorkScope(const WorkScope&) = delete;
  ~WorkScope() { gate_.leave(); }

 private:
  Gate& gate_;
};

}  // namespace vrampool::core
