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

// A piece goes on until it has named enough that is new.
std::vector<size_t> Pager::ends_of_pieces(const std::vector<Names>& stages) {
  constexpr size_t kPiecesPerCard = 8, kMostPieces = 64;
  Mover mover(residency_);
  std::vector<Blocks> named;
  for (const Names& stage : stages) named.push_back(find(mover, stage).blocks);
  size_t on_card = 0;
  for (Pool* pool : mover.pools())
    on_card += std::min(mover.budget_of(*pool).limit, pool->setting().capacity);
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
size_t Pager::launch_in_pieces(const Names& graph, const std::vector<Names>& stages, const Pieces& pieces) {
  if (Gate::depth() > 0) return 0;
  Standstill standstill(residency_);
  if (residency_.is_asleep() || !reach_soon(standstill) || !is_better_in_pieces(graph)) return 0;
  standstill.keep_gate_closed();
  std::vector<size_t> ends = ends_of_pieces(stages);
  pieces.make(ends);
  size_t first = 0;
  bool may_move = true;
  for (size_t end : ends) {
    std::unique_ptr<Lap> lap;
    try {
      Names names{.kernel = graph.kernel + first + 1, .is_graph = true, .stream = graph.stream};
      for (size_t stage = first; stage < end; ++stage) names.add_all(stages[stage].words);
      Look look = look_at(names, true);
      // Only its own pieces are running, so they get the longest wait, but only one that comes to nothing.
      if (look.wants_fetch && may_move &&
          (may_move = !standstill.reach(Clock::now() + Patience::kMost + times_.expected_wait()))) {
        fetch(names, look.resumed);
        look.to_time = wake_named(names);
      }
      lap = begin_lap(look.to_time, names.stream);
    } catch (const std::exception&) {
      may_move = false;  // the rest runs where it lies, unless some of that could not be mapped again
    }
    if (residency_.is_asleep() || !pieces.launch(first, end)) break;
    first = end;
  }
  residency_.gate.note_work();
  return first;
}

}  // namespace vrampool::core
