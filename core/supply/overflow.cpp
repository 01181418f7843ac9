// Blocks that lie partly in host memory. Kernels are many times slower there, so a block has only what the
// card can't give. Such pages are slow to make too, so free ones are kept until a trim.
#include "supply/page_supply.hpp"

namespace vrampool::core {

Range* PageSupply::overflow(const Need& need, size_t host_room) {
  auto shortfall_up_to = [&](Zone zone) {
    Holes holes = space_.holes(need.lane, {zone, need.size, Reach::kAll});
    bool has_page = std::ranges::any_of(holes, [&](Span hole) { return pages_.covered_by(hole).size > 0; });
    return need.for_small_blocks && has_page ? 0 : shortfall_of(need, holes);
  };
  size_t room = round_down(std::min(need.room, driver_.uncounted().memory().obtainable()), kPageSize);
  host_room = round_down(host_room, kPageSize);
  if (shortfall_up_to(kHostZone) > room + host_room) return nullptr;
  if (size_t bytes = std::min(room, shortfall_up_to(kCoarsestZone)))
    grow(bytes, room, growth_zone(need), {cut_for(need, need.zone).largest});

  size_t missing = shortfall_up_to(kHostZone);
  if (missing > host_room) return nullptr;
  // Each growth comes after every other remedy, so the steps get longer.
  size_t step = std::clamp(round_down(overflow() / 16, kPageSize), missing, host_room);
  Range* range = nullptr;
  bool has_fit = fits([&] {
    if (missing > 0) pages_.grow(pages_.plan_on_host(step, overflow() + host_room), {});
    range = take_with_least_of_host(need);
  });
  if (!has_fit) aliases_.note_refusal();
  return range;
}

Range* PageSupply::take_with_least_of_host(const Need& need) {
  Holes all = space_.holes(need.lane, {kHostZone, need.size, Reach::kAll}), fewest;
  std::ranges::copy_if(all, std::back_inserter(fewest),
                       [](auto& hole) { return hole.first->zone != kHostZone; });
  size_t wanted = shortfall_of(need, fewest);
  if (wanted >= need.size)
    if (Range* range = space_.carve_best(all, need.size, need.for_small_blocks)) return range;
  if (need.for_small_blocks) return nullptr;

  for (const Hole& hole : all) {
    Span pages = pages_.covered_by(hole);
    pages.size = hole.first->zone == kHostZone ? std::min(pages.size, wanted) : 0;
    if (pages.size > 0) fewest.push_back({pages, hole.first});
    wanted -= pages.size;
  }
  std::ranges::sort(fewest, {}, &Hole::start);
  for (const Holes* holes : {&fewest, &all}) {
    if (Range* range = space_.carve_best(*holes, need.size)) return range;
    if (Range* range = aliases_.reuse(*holes, need.size)) return range;
    if (shortfall_of(need, *holes) == 0) return aliases_.stitch(*holes, need.size);
  }
  return nullptr;
}

void PageSupply::release_overflow() {
  release_strays();
  if (!pages_.has_host_zone()) return;
  Holes pages;
  for (const Hole& hole : space_.holes(space_.clean, {kHostZone, kPageSize, Reach::kAll}))
    if (Span whole = pages_.covered_by(hole); whole.size > 0 && hole.first->zone == kHostZone)
      pages.push_back({whole, hole.first});
  release(pages);
}

// One run at a time, since a release cuts its hole.
bool PageSupply::release_strays() {
  auto release_a_run = [&] {
    for (const Hole& hole : space_.holes(space_.clean, {kCoarsestZone, kPageSize, Reach::kAll}))
      if (Span run = pages_.first_on_host(pages_.covered_by(hole)); run.size > 0) {
        Holes pages;
        pages.push_back({run, hole.first});
        return release(pages), true;
      }
    return false;
  };
  while (pages_.has_strays() && release_a_run()) continue;
  pages_.chores.attempt();
  return pages_.has_strays();
}

}  // namespace vrampool::core
