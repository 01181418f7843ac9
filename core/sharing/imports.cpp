#include "sharing/imports.hpp"

#include <bit>
#include <cstdlib>

namespace vrampool::core {

void attempt_on(int device, const std::function<void(Driver&)>& calls) noexcept try {
  static std::recursive_mutex& mutex = *new std::recursive_mutex;
  static bool is_exiting = false;
  // The first call comes with the first mapping, so this runs before the driver's own handlers.
  [[maybe_unused]] static int registered = std::atexit([] {
    if (!process.is_forked()) is_exiting = (void(std::lock_guard(mutex)), true);
  });
  Driver& driver = process.driver();
  std::lock_guard lock(mutex);
  if (is_exiting) return;
  DeviceScope scope(driver, device);
  calls(driver);
} catch (const std::exception&) {
}

ImportedPages::ImportedPages(int device) : device_(process.resolve(device)) {
  Driver& driver = process.driver();
  for (int peer = 0; peer < driver.device_count(); ++peer)
    if (peer != device_ && driver.can_reach(peer, device_)) peers_.push_back(peer);
}

void ImportedPages::import(PageName page, int descriptor) {
  if (has(page.key)) return;
  DeviceScope scope(process.driver(), device_);
  pages_.emplace(page.key, Page{process.driver().import_page(descriptor, page.size), {}});
}

auto ImportedPages::begin_use(const std::vector<PageName>& run) -> Use {
  std::optional<Use> found = find(run);
  Use use = found ? *found : map(run);
  ++use.window->users;
  for (Place& place : std::span(use.window->places).subspan(use.first, use.count)) ++place.users;
  windows_.splice(windows_.end(), windows_, use.window);
  if (!found) attempt_on(device_, [&](Driver&) { evict(); });
  return use;
}

void ImportedPages::end_use(const Use& use) noexcept {
  --use.window->users;
  for (Place& place : std::span(use.window->places).subspan(use.first, use.count)) --place.users;
  // The window goes with its last page, which can only be the last of these.
  for (size_t position = use.first; position < use.first + use.count; ++position)
    if (PageKey key = use.window->places[position].page.key; pages_.at(key).is_given_up) forget(key);
}

auto ImportedPages::find(const std::vector<PageName>& run) const -> std::optional<Use> {
  auto holds = [](const Place& place, PageName page) {
    return place.is_mapped && place.page.key == page.key;
  };
  for (auto [window, first] : pages_.at(run.at(0).key).places)
    if (first + run.size() <= window->places.size() &&
        std::ranges::equal(std::span(window->places).subspan(first, run.size()), run, holds))
      return Use{window, first, run.size()};
  return std::nullopt;
}

auto ImportedPages::map(const std::vector<PageName>& run) -> Use {
  Driver& driver = process.driver();
  DeviceScope scope(driver, device_);
  size_t size = 0, size_bits = 0;
  for (PageName page : run) size += page.size, size_bits |= page.size;
  Address start = driver.reserve_addresses(size, size_t{1} << std::countr_zero(size_bits));
  auto window = windows_.insert(windows_.end(), {start, size, {}});
  try {
    for (PageName name : run) {
      Page& page = pages_.at(name.key);
      Place& place = window->places.emplace_back(Place{name, start});
      driver.map(start, name.size, page.handle);
      place.is_mapped = true;
      ++window->mapped, ++mappings_;
      page.places.emplace_back(window, window->places.size() - 1);
      start += name.size;
    }
    open(*window);
  } catch (...) {
    attempt_on(device_, [&](Driver&) { close(window); });
    throw;
  }
  return {window, 0, run.size()};
}

void ImportedPages::open(const Window& window) {
  process.driver().open(window.start, window.size, {&device_, 1});
  // Enabling peer access does not cover mapped pages. As with the pools, a refusal concerns nobody yet.
  for (int peer : peers_)
    attempt_on(device_, [&](Driver& driver) { driver.open(window.start, window.size, {&peer, 1}); });
}

void ImportedPages::evict() {
  size_t most = kMappingsPerPage * pages_.size() + kSpareMappings;
  for (auto next = windows_.begin(); next != windows_.end() && mappings_ > most;)
    if (auto window = next++; window->users == 0) close(window);
}

void ImportedPages::close(Windows::iterator window) {
  for (size_t position = 0; position < window->places.size(); ++position)
    if (window->places[position].is_mapped) unmap(window, position);
  Window closed = std::move(*window);
  windows_.erase(window);
  attempt_on(device_, [&](Driver& driver) { driver.free_addresses(closed.start, closed.size); });
}

// The books change even if the driver refuses, so that the place never serves again.
void ImportedPages::unmap(Windows::iterator window, size_t position) {
  Place& place = window->places[position];
  place.is_mapped = false;
  --window->mapped, --mappings_;
  std::erase(pages_.at(place.page.key).places, std::pair(window, position));
  attempt_on(device_, [&](Driver& driver) { driver.unmap(place.start, place.page.size); });
}

void ImportedPages::forget(PageKey key) {
  auto found = pages_.find(key);
  if (found == pages_.end()) return;
  found->second.is_given_up = true;
  auto& places = found->second.places;
  for (size_t index = places.size(); index-- > 0;) {
    auto [window, position] = places[index];
    if (window->places[position].users > 0) continue;
    unmap(window, position);
    if (window->mapped == 0) close(window);
  }
  if (!places.empty()) return;
  attempt_on(device_, [&](Driver& driver) { driver.release_page(found->second.handle); });
  pages_.erase(found);
}

void ImportedPages::forget(std::span<const PageKey> keys) noexcept {
  for (PageKey key : keys) forget(key);
}

void ImportedPages::forget_all() noexcept {
  for (auto next = pages_.begin(); next != pages_.end();) forget(next++->first);
}

}  // namespace vrampool::core
