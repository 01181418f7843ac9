// Pages that leave the card and come back, with every address kept, in aliases too.
#include <set>

#include "supply/page_supply.hpp"

namespace vrampool::core {
namespace {

// The bytes of a block, at home.
template <class Visit>
void for_each_part(const Range* block, Visit visit) {
  if (!block->stitched) return visit(Span{block->start, block->size});
  for (const Range* part = block->previous; part; part = part->next) visit(Span{part->start, part->size});
}

template <class Visit>
void for_each_page(const Pages& pages, Span run, Visit visit) {
  for (Address start = run.start; start < run.end(); start = pages.page_at(start).end())
    visit(pages.page_at(start));
}

}  // namespace

std::vector<Span> PageSupply::pages_in_use(std::span<const Range* const> spared) {
  std::set<Address> staying;
  for (const Range* block : spared)
    for_each_part(block, [&](Span part) {
      for_each_page(pages_, part, [&](Span page) { staying.insert(page.start); });
    });
  Holes clean = space_.holes(space_.clean, {kHostZone, kPageSize, Reach::kAll});
  std::vector<Span> pages = pages_.present();
  std::erase_if(pages, [&](Span page) {
    const Hole* hole = clean.around(page.start);
    return (hole && hole->end() >= page.end()) || staying.contains(page.start);
  });
  return pages;
}

std::vector<Span> PageSupply::own_pages(const Range* block) const {
  std::vector<Span> pages;
  for_each_part(block, [&](Span part) {
    for_each_page(pages_, pages_.covered_by(part), [&](Span page) { pages.push_back(page); });
  });
  std::ranges::sort(pages, {}, &Span::start);
  return pages;
}

bool PageSupply::lies_on_strays(const Range* block) const {
  bool found = false;
  if (pages_.has_strays())
    for_each_part(block, [&](Span part) { found |= pages_.first_on_host(pages_.touched_by(part)).size > 0; });
  return found;
}

std::vector<Span> PageSupply::runs_of(std::span<const Span> pages, bool vacated) const {
  std::vector<Span> runs;
  for (Span page : pages) {
    if (pages_.is_vacated(page.start) != vacated) continue;
    if (runs.empty() || runs.back().end() != page.start) runs.push_back({page.start, 0});
    runs.back().size += page.size;
  }
  return runs;
}

void PageSupply::vacate(std::span<const Span> pages) {
  std::vector<Span> runs = runs_of(pages, false);
  pages_.vacate(runs, aliases_.images_of(runs));
}

void PageSupply::refill(std::span<const Span> pages, size_t room, size_t host_room) {
  std::vector<Span> runs = runs_of(pages, true);
  pages_.refill(runs, aliases_.images_of(runs), room, host_room);
}

void PageSupply::release_all(Lane& lane) {
  Holes pages;
  for (Zone zone = 0; zone <= kHostZone; ++zone)
    lane.bins(false, zone).for_each(kPageSize, [&](Range* range) {
      if (Span whole = pages_.covered_by({range->start, range->size}); whole.size > 0)
        pages.push_back({whole, range});
    });
  std::ranges::sort(pages, {}, &Hole::start);
  release(pages);
  pages_.chores.attempt();
}

}  // namespace vrampool::core
