// A graph that names more than the card holds can't have it all there at once. If it is slow for that, it is
// launched a piece at a time, and each piece is paged as a kernel would be.
#include <set>

#include "mover/policies/pager.hpp"

namespace vrampool::core {

bool Pager::is_better_in_pieces(const Names& graph) {
  Mover mover(residency_);
  notices.note_paging(mover, times_.collect(mover));
  Named named = find(mover, graph);
  Launch launch = launch_of(mover, named, graph);
  if (!launch.pool || !std::ranges::all_of(named.blocks, &Range::is_awake, &BlockAt::range)) return false;
  launch.newly_visited = launch.off_card;
  std::optional<double> passes = times_.measured_passes_of(mover, launch);
  return passes >= Chooser::kPassesOfRoundTrip &&
         launch.bytes > mover.budget_of(*launch.pool).ledger.on_card() + mover.room_on_card(*launch.pool);
}

// Each launch costs by the size of the whole graph, so a piece goes on until it has named enough that is new.
std::vector<size_t> Pager::ends_of_pieces(const std::vector<Names>& stages) {
  constexpr size_t kPiecesPerCard = 8, kMostPieces = 128;
  Mover mover(residency_);
  std::vector<Blocks> named;
  for (const Names& stage : stages) named.push_back(find(mover, stage).blocks);
  size_t on_card = mover.sum_of(&Ledger::reserved) - mover.sum_of(&Ledger::overflow);
  for (size_t enough = on_card / kPiecesPerCard + 1;; enough *= 2) {
    std::vector<size_t> ends;
    std::set<const Range*> before, own;
    for (size_t stage = 0, bytes = 0; stage < named.size(); ++stage) {
      for (BlockAt block : named[stage])
        if (own.insert(block.range).second && !before.contains(block.range)) bytes += block.range->size;
      if (bytes < enough && stage + 1 < named.size()) continue;
      ends.push_back(stage + 1);
      before = std::exchange(own, {});
      bytes = 0;
    }
    if (ends.size() <= kMostPieces) return ends;
  }
}

// The gate stays closed throughout, or another thread's work could land between two pieces on one stream.
void Pager::launch_in_pieces(const Names& graph, const std::vector<Names>& stages, Launcher& launcher) {
  if (Gate::depth() > 0) return;
  Standstill standstill(residency_);
  if (residency_.is_asleep() || !reach_soon(standstill) || !is_better_in_pieces(graph)) return;
  standstill.keep_gate_closed();
  std::vector<size_t> ends = ends_of_pieces(stages);
  size_t first = 0;
  try {
    bool may_wait = true, is_going = launcher.begin();
    for (auto end = ends.begin(); is_going && end != ends.end(); ++end) {
      Names names{.kernel = graph.kernel + first + 1, .is_graph = true, .stream = graph.stream};
      for (size_t stage = first; stage < *end; ++stage) names.add_all(stages[stage].words);
      Look look = look_at(names, true);
      // Only its own pieces are running, so they get the longest wait, but only one that comes to nothing.
      if (look.wants_fetch && may_wait &&
          (may_wait = !standstill.reach(Clock::now() + Patience::kMost + times_.expected_wait()))) {
        fetch(names, look.resumed);
        look.to_time = wake_named(names);
      }
      std::unique_ptr<Lap> lap = begin_lap(look.to_time, names.stream);
      if ((is_going = launcher.launch(first, *end))) first = *end;
    }
  } catch (const std::exception&) {
    // A move has failed. The rest runs where it lies, unless some of that could not be mapped again.
    if (first > 0 && !residency_.is_asleep() && launcher.launch(first, stages.size())) first = stages.size();
  }
  launcher.finish(first == stages.size());
  residency_.gate.note_work();
}

}  // namespace vrampool::core
