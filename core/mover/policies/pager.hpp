// Brings blocks to the card as they are made and used. With overflow, others make way for them. Whatever
// can't come soon is used where it lies.
#pragma once

#include "mover/policies/chooser.hpp"
#include "mover/policies/kernel_times.hpp"
#include "mover/policies/names.hpp"
#include "mover/policies/notices.hpp"
#include "mover/policies/patience.hpp"
#include "mover/policies/sleeper.hpp"

namespace vrampool::core {

struct Wanted {
  BlockAt block;
  size_t bytes;  // at most
};

class Pager final : public Keeper {
 public:
  Pager(Residency& residency, Sleeper& sleeper) : residency_(residency), sleeper_(sleeper) {}

  // Times the work that is queued on the stream while it lives.
  struct Lap {
    Pager& pager;
    Launch launch;
    Stream stream;
    OwnedEvent start;
    ~Lap();
  };

  // For a call that is inside the gate, and has queued nothing yet. `name` adds to the Names that it is
  // given. It throws only if the call would fault. Keep the result until the call returns.
  template <class Name>
  std::unique_ptr<Lap> prepare_for(Name name) {
    if (residency_.has_any_to_heed()) [[unlikely]]
      return prepare(std::ref(name));
    return nullptr;
  }
  // `insists`: however lately fetching has been of no use.
  std::unique_ptr<Lap> prepare(const std::function<void(Names&)>& name, bool insists = false);

  // pieces.cpp. For a graph's launch, outside the gate.
  bool is_better_in_pieces(const Names& graph);
  struct Pieces {
    std::function<void(std::span<const size_t> ends)> make;  // one that ends with each of these stages
    std::function<bool(size_t first, size_t end)> launch;    // false if it was not queued
  };
  // Returns how many stages were queued, which may be none. It throws only before the first.
  size_t launch_in_pieces(const Names& graph, const std::vector<Names>& stages, const Pieces& pieces);

  void as_work(const std::function<void()>& action) override;
  bool admit(Pool& pool, Range& block) override;
  void release_spare_host_pages() noexcept override;
  bool is_needed_for_work() const override { return residency_.has_any_to_heed(); }

  Notices notices;

 private:
  // What a call names.
  struct Named {
    Blocks blocks;
    PageList of_graphs;
  };
  struct Look {
    bool wants_fetch = false, is_any_asleep = false;
    uint32_t resumed = 0;
    Launch to_time{};
  };
  // When fetching last brought nothing. It is tried again once less is in use, after a move, or after a
  // while.
  struct Setback {
    Clock::time_point until{};
    size_t in_use = 0;
  };

  Named find(const Mover& mover, const Names& names) const;
  Launch launch_of(const Mover& mover, const Named& named, const Names& names) const;
  Look look_at(const Names& names, bool insists);
  std::vector<Wanted> to_fetch(Mover& mover, const Named& named, const Launch& launch);
  void fetch(const Names& names, uint32_t resumed);
  std::vector<size_t> ends_of_pieces(const std::vector<Names>& stages);
  Launch wake_named(const Names& names);
  std::unique_ptr<Lap> begin_lap(const Launch& launch, std::optional<Stream> stream) noexcept;
  PageList make_room(Mover& mover, const PageList& wanted, bool may_evict, const PageList& spared = {},
                     size_t kept_unused = 0);
  void move(Mover& mover, const Mover::Plan& plan, const PageList& evicted);
  bool reach_soon(Standstill& standstill) {
    return patience_.reach(standstill, residency_.first_pool()->setting(), times_.expected_wait());
  }

  Residency& residency_;
  Sleeper& sleeper_;
  Patience patience_;

  // Under the pools' locks.
  Chooser chooser_;
  KernelTimes times_;
  std::array<Setback, 2> setbacks_;  // of copies, and of kernels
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
