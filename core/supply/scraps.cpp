#include "supply/scraps.hpp"

#include <algorithm>

namespace vrampool::core {

Scraps::Scraps(const Pages& pages, const Holes& holes, std::span<const Span> head) {
  std::vector<Span> taken(head.begin(), head.end());
  std::ranges::sort(taken, {}, &Span::start);
  auto part = taken.begin();
  for (const Hole& hole : holes) {
    Address start = hole.start;
    for (; part != taken.end() && part->start < hole.end(); start = part++->end())
      add(pages, {start, part->start - start}, hole.first->zone);
    add(pages, {start, hole.end() - start}, hole.first->zone);
  }
  if (!head.empty()) opening_ = {};
  // A block never has a page twice, not even for different bytes.
  Span first = head.empty() ? opening_ : head[0];
  if (first.size > 0 && pages.page_at(first.start).start == closing_.start)
    (head.empty() && opening_.size < closing_.size ? opening_ : closing_) = {};
}

void Scraps::add(const Pages& pages, Span free, Zone zone) {
  if (free.size == 0) return;
  Span whole = pages.covered_by(free);
  if (whole.start > free.end()) return;  // inside one page
  if (whole.start - free.start > opening_.size) opening_ = {free.start, whole.start - free.start};
  if (free.end() - whole.end() > closing_.size) closing_ = {whole.end(), free.end() - whole.end()};
  if (whole.size > 0) whole_.push_back({whole, zone});
  whole_bytes_ += whole.size;
}

// The partial pages are used first, since nothing else may fit them. Then come the largest runs of the
// largest pages, with the largest last: it is the likeliest to be free when the alias is extended.
std::vector<Span> Scraps::pick(const Pages& pages, size_t size) {
  std::ranges::stable_sort(whole_, std::greater(),
                           [](const Run& run) { return std::pair(run.zone, run.size); });
  std::vector<Span> parts;
  size_t found = opening_.size + closing_.size;
  for (auto run = whole_.begin(); run != whole_.end() && found < size; ++run) {
    size_t wanted = std::min(run->size, size - found);
    parts.push_back(pages.touched_by({run->end() - wanted, wanted}));
    found += parts.back().size;
  }
  if (opening_.size > 0) parts.push_back(opening_);
  std::ranges::reverse(parts);
  parts.push_back(closing_);
  size_t count = 0;
  for (; size > 0; ++count) size -= parts[count].size = std::min(parts[count].size, size);
  parts.resize(count);
  return parts;
}

}  // namespace vrampool::core
