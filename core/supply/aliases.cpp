#include "supply/aliases.hpp"

#include <algorithm>
#include <utility>

#include "supply/scraps.hpp"

namespace vrampool::core {

// Visits free stretches of up to `size` bytes, each from its earliest start for which `visit` is true. A few
// seams for each hole bound the time, however many aliases there are.
template <class Visit>
void Aliases::for_each_stretch(const Holes& holes, size_t size, Visit visit) {
  constexpr size_t kSeamsPerHole = 6;
  auto look_from = [&](Entry alias, size_t first) {
    const std::vector<Piece>& pieces = alias->pieces;
    if (first > 0 && pieces[first - 1].end() == pieces[first].start) {
      const Hole* hole = holes.around(pieces[first].home.start);
      bool is_whole = hole && hole->end() >= pieces[first].home.end();
      if (is_whole && holes.around(pieces[first - 1].home.end() - 1)) return;  // it starts earlier
    }
    for (; first < pieces.size(); ++first)
      if (Stretch stretch = stretch_from(alias, first, holes, size); stretch.size == 0 || visit(stretch))
        return;
  };

  size_t left = kSeamsPerHole * std::max(holes.size(), Reach::kFew);
  for (const Hole& hole : holes)
    for (auto entry = seams_.upper_bound(hole.start); entry != seams_.end() && entry->first <= hole.end();
         ++entry) {
      if (left-- == 0) return;
      auto [alias, at, next_home] = entry->second;
      if (next_home && !holes.around(next_home)) continue;
      auto piece = std::ranges::lower_bound(alias->pieces, at, {}, &Piece::end);
      if (piece != alias->pieces.end()) look_from(alias, static_cast<size_t>(piece - alias->pieces.begin()));
    }
}

auto Aliases::stretch_from(Entry alias, size_t first, const Holes& holes, size_t most) -> Stretch {
  const std::vector<Piece>& pieces = alias->pieces;
  const Hole* hole = holes.around(pieces[first].home.end() - 1);
  size_t size = hole ? std::min(pieces[first].home.size, pieces[first].home.end() - hole->start) : 0;
  Stretch stretch{{pieces[first].end() - size, size}, alias, first, first};
  for (size_t next = first + 1; hole && stretch.size < most && next < pieces.size(); ++next) {
    const Piece& piece = pieces[next];
    if (piece.start != stretch.end() || !(hole = holes.around(piece.home.start))) break;
    stretch.size += std::min(piece.home.size, hole->end() - piece.home.start);
    stretch.last = next;
  }
  stretch.size = std::min(stretch.size, most);
  return stretch;
}

std::vector<Span> Aliases::parts_of(const Stretch& stretch) {
  std::vector<Span> parts;
  for (size_t at = stretch.first; at <= stretch.last; ++at) {
    const Piece& piece = stretch.alias->pieces[at];
    Address start = std::max(piece.start, stretch.start), end = std::min(piece.end(), stretch.end());
    parts.push_back({piece.home.start + (start - piece.start), end - start});
  }
  return parts;
}

// An alias that was extended may have a page twice, but a block must not.
bool Aliases::has_twins(const Stretch& stretch) const {
  std::vector<Span> parts = parts_of(stretch);
  for (Span* partial : {&parts.front(), &parts.back()}) *partial = pages_.touched_by(*partial);
  std::ranges::sort(parts, {}, &Span::start);
  return std::ranges::adjacent_find(parts, [](Span one, Span next) { return one.end() > next.start; }) !=
         parts.end();
}

// The stretch that has existed longest wins: then a program that repeats itself meets the same ones again.
Range* Aliases::reuse(const Holes& holes, size_t size) {
  std::optional<Stretch> best;
  auto age = [](const Stretch& stretch) { return stretch.alias->pieces[stretch.last].stitch; };
  for_each_stretch(holes, size, [&](const Stretch& stretch) {
    if (stretch.size < size || (best && age(stretch) >= age(*best))) return true;
    if (has_twins(stretch)) return false;
    best = stretch;
    return true;
  });
  return best ? assemble(best->alias, *best, parts_of(*best), holes) : nullptr;
}

// Extending an alias whose last bytes are free maps fewer pages than making a new one.
Range* Aliases::stitch(const Holes& holes, size_t size) {
  pages_.chores.finish();
  pages_.chores.prepare(2);  // to undo the mappings and the alias
  std::optional<Stretch> tail;
  for_each_stretch(holes, size, [&](const Stretch& stretch) {
    const Alias& alias = *stretch.alias;
    if (stretch.size == size) return false;
    if (stretch.end() != alias.addresses.start + alias.filled ||
        stretch.start + size > alias.addresses.end() || (tail && stretch.size <= tail->size))
      return true;
    if (has_twins(stretch)) return false;
    tail = stretch;
    return true;
  });
  return stitch(holes, size, tail);
}

Range* Aliases::stitch(const Holes& holes, size_t size, const std::optional<Stretch>& tail) {
  std::vector<Span> parts = tail ? parts_of(*tail) : std::vector<Span>();
  Scraps scraps(pages_, holes, parts);
  size_t missing = size - (tail ? tail->size : 0);
  if (tail && scraps.capacity() < missing) return stitch(holes, size, std::nullopt);
  std::vector<Span> runs;
  size_t mapped = 0;
  for (Span part : scraps.pick(pages_, missing)) {
    parts.push_back(part);
    mapped += runs.emplace_back(pages_.touched_by(part)).size;
  }
  if (tail && tail->end() + mapped > tail->alias->addresses.end()) return stitch(holes, size, std::nullopt);
  Entry alias = tail ? tail->alias : add_alias(mapped * kRoomToExtend);
  try {
    extend(alias, runs);
  } catch (...) {
    if (!tail) drop(alias);
    pages_.chores.attempt();
    throw;
  }
  Address start = tail ? tail->start : alias->addresses.start + (parts[0].start - runs[0].start);
  return assemble(alias, {start, size}, parts, holes);
}

auto Aliases::add_alias(size_t size) -> Entry {
  std::list<Alias> fresh(1);
  Entry alias = fresh.begin();
  alias->addresses = {driver_.uncounted().reserve_addresses(size, kPageSize), size};
  try {
    by_address_[alias->addresses.start] = alias;
  } catch (...) {
    pages_.chores.free_addresses(alias->addresses.start, size);
    throw;
  }
  alias->list = &idle_;
  idle_.splice(idle_.begin(), fresh);
  return alias;
}

void Aliases::extend(Entry alias, std::span<const Span> runs) {
  alias->pieces.reserve(alias->pieces.size() + runs.size());
  alias->seams.reserve(alias->seams.size() + runs.size());
  Address at = alias->addresses.start + alias->filled;
  for (auto run = runs.begin(); run != runs.end(); ++run) {
    Seam seam{alias, at += run->size, run + 1 == runs.end() ? 0 : run[1].start};
    alias->seams.push_back(seams_.emplace(run->end(), seam));
  }

  size_t mappings = pages_.map(alias->addresses.start + alias->filled, runs);
  alias->mappings += mappings;
  mappings_ += mappings;
  if (alias->list == &held_) held_mappings_ += mappings;
  ++stitches_;
  for (Span run : runs) {
    alias->pieces.push_back({run, alias->addresses.start + alias->filled, stitches_});
    alias->filled += run.size;
  }
}

Range* Aliases::assemble(Entry alias, Span bytes, std::span<const Span> parts, const Holes& holes) {
  space_.store.prepare(2 * parts.size() + 3);
  Range* block = space_.store.make(bytes.start, bytes.size);
  block->stitched = true;
  for (Span part : parts) {
    Range* range = space_.carve(holes.around(part.start)->first, part.start, part.size);
    range->next = std::exchange(block->previous, range);
  }
  ++alias->blocks;
  if (alias->list == &idle_) move(alias, busy_);
  return block;
}

void Aliases::move(Entry alias, std::list<Alias>& list) {
  if (alias->list == &held_) held_mappings_ -= alias->mappings;
  if (&list == &held_) held_mappings_ += alias->mappings;
  list.splice(list.end(), *std::exchange(alias->list, &list), alias);
}

void Aliases::take_apart(Range* block, Lane& lane, Epoch now) {
  Entry alias = std::prev(by_address_.upper_bound(block->start))->second;
  --alias->blocks;
  alias->last_free = now;
  if (lane.held) move(alias, held_);
  if (alias->blocks == 0 && alias->list == &busy_) move(alias, idle_);
  for (Range* part = block->previous; part;) space_.give(std::exchange(part, part->next), lane, now);
  space_.store.recycle(block);
}

Address Aliases::home_of(Address address) const {
  if (!has_address(address)) return address;
  const std::vector<Piece>& pieces = std::prev(by_address_.upper_bound(address))->second->pieces;
  auto piece = std::ranges::upper_bound(pieces, address, {}, &Piece::end);
  return piece != pieces.end() && address >= piece->start ? piece->home.start + (address - piece->start)
                                                          : address;
}

// Joins neighbours, since the driver takes any number of pages in one call.
template <class Visit>
void Aliases::for_each_mapped(const std::vector<Piece>& pieces, Visit visit) const {
  Span mapped{0, 0};
  for (const Piece& piece : pieces)
    pages_.for_each_mapped(piece.home, [&](Span run) {
      Address start = piece.start + (run.start - piece.home.start);
      if (start != mapped.end()) {
        if (mapped.size > 0) visit(mapped);
        mapped = {start, 0};
      }
      mapped.size += run.size;
    });
  if (mapped.size > 0) visit(mapped);
}

size_t Aliases::count_mapped(const std::vector<Piece>& pieces) const {
  size_t count = 0;
  for_each_mapped(pieces, [&](Span) { ++count; });
  return count;
}

// The caller has prepared a chore for each mapped stretch, and one more.
void Aliases::drop(Entry alias) {
  for_each_mapped(alias->pieces, [&](Span mapped) { pages_.chores.unmap(mapped.start, mapped.size); });
  pages_.chores.free_addresses(alias->addresses.start, alias->addresses.size);
  move(alias, idle_);
  mappings_ -= alias->mappings;
  for (Seams::iterator seam : alias->seams) seams_.erase(seam);
  by_address_.erase(alias->addresses.start);
  idle_.erase(alias);
}

void Aliases::evict(Epoch finished) {
  while (wants_tidying() && !idle_.empty() && idle_.front().last_free <= finished) {
    pages_.chores.prepare(count_mapped(idle_.front().pieces) + 1);
    drop(idle_.begin());
  }
  was_refused_ = false;
}

void Aliases::release_holds(Epoch now) {
  while (!held_.empty()) {
    held_.front().last_free = now;
    move(held_.begin(), held_.front().blocks > 0 ? busy_ : idle_);
  }
}

// Nothing can touch a clean page through an alias, even one that has blocks elsewhere.
void Aliases::forget(const Holes& pages) {
  for (auto entry = by_address_.begin(); entry != by_address_.end();) forget(entry++->second, pages);
}

void Aliases::forget_where_idle(std::span<const Span> runs, Epoch finished) {
  Holes pages;
  for (Span run : runs) pages.push_back({run, nullptr});
  for (auto next = idle_.begin(); next != idle_.end();)
    if (Entry alias = next++; alias->last_free <= finished) forget(alias, pages);
}

void Aliases::forget(Entry alias, const Holes& pages) {
  auto first_within = [&](const Piece& piece) {
    auto run = std::upper_bound(pages.begin(), pages.end(), piece.home.start,
                                [](Address at, Span next) { return at < next.end(); });
    return run != pages.end() && run->start < piece.home.end() ? run : pages.end();
  };
  if (std::ranges::all_of(alias->pieces,
                          [&](const Piece& piece) { return first_within(piece) == pages.end(); }))
    return;
  std::vector<Piece> kept, gone;
  for (Piece rest : alias->pieces) {
    auto cut_off = [&](Address end, std::vector<Piece>& pieces) {
      size_t size = std::clamp(end, rest.home.start, rest.home.end()) - rest.home.start;
      if (size > 0) pieces.push_back({{rest.home.start, size}, rest.start, rest.stitch});
      rest = {{rest.home.start + size, rest.home.size - size}, rest.start + size, rest.stitch};
    };
    for (auto run = first_within(rest); run != pages.end() && rest.home.size > 0; ++run) {
      cut_off(run->start, kept);
      cut_off(run->end(), gone);
    }
    cut_off(rest.home.end(), kept);
  }
  pages_.chores.prepare(count_mapped(gone) + 1);
  if (kept.empty()) return drop(alias);
  for_each_mapped(gone, [&](Span mapped) { pages_.chores.unmap(mapped.start, mapped.size); });
  alias->pieces = std::move(kept);
}

std::vector<Pages::Image> Aliases::images_of(std::span<const Span> runs) const {
  std::vector<Pages::Image> images;
  for (const auto& [address, alias] : by_address_)
    for (const Piece& piece : alias->pieces)
      for (auto run = std::ranges::upper_bound(runs, piece.home.start, {}, &Span::end);
           run != runs.end() && run->start < piece.home.end(); ++run) {
        Address start = std::max(run->start, piece.home.start), end = std::min(run->end(), piece.home.end());
        images.push_back({piece.start + (start - piece.home.start), {start, end - start}});
      }
  return images;
}

void Aliases::reopen() {
  for (auto& [start, alias] : by_address_)
    for_each_mapped(alias->pieces, [&](Span mapped) { pages_.open(mapped); });
}

}  // namespace vrampool::core
