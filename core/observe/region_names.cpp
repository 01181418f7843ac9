#include "observe/region_names.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/error.hpp"
#include "base/sizes.hpp"

namespace vrampool::core::regions {
namespace {

constexpr size_t kMost = UINT16_MAX, kLongestName = 100;

std::mutex mutex;
std::atomic<uint64_t> entries = 0;
thread_local Entry of_this_thread;

// Never destroyed, since frees still arrive while a process exits.
auto& ids = *new std::unordered_map<std::string, RegionId>{{"", 0}};
std::atomic<const std::string*> names[kMost + 1];

}  // namespace

int visits = 0;

RegionId named(const std::string& name) {
  if (name.empty() || name.size() > kLongestName) refuse("a region's name must have 1 to 100 bytes");
  if (std::ranges::any_of(name, [](unsigned char c) { return c < ' '; }))
    refuse("a region's name can't have control characters");
  std::lock_guard lock(mutex);
  if (auto found = ids.find(name); found != ids.end()) return found->second;
  if (ids.size() > kMost) refuse("there are 65,535 regions already, which is the most: use a name again");
  auto& [kept, region] = *ids.emplace(name, static_cast<RegionId>(ids.size())).first;
  names[region] = &kept;
  return region;
}

RegionId known(const std::string& name) {
  constexpr size_t kMostListed = 10;
  std::lock_guard lock(mutex);
  if (auto found = ids.find(name); found != ids.end() && found->second) return found->second;
  std::string others;
  for (size_t region = 1; region < ids.size() && region <= kMostListed; ++region)
    others += (region > 1 ? ", " : "") + in_quotes(*names[region]);
  if (ids.size() > kMostListed + 1)
    others += " and " + std::to_string(ids.size() - kMostListed - 1) + " more";
  refuse("there is no region " + in_quotes(name) + ": " +
         (others.empty() ? "none has been entered yet" : "the regions are " + others));
}

std::string_view name(RegionId region) { return region ? std::string_view(*names[region]) : ""; }

bool any() { return names[1] != nullptr; }

std::atomic<Entry (*)()> find_for_this_task = nullptr;

Entry enter(RegionId region) { return {region, ++entries}; }

Entry set_for_this_thread(Entry entry) {
  count_visits((entry.region != 0) - (of_this_thread.region != 0));
  return std::exchange(of_this_thread, entry);
}

RegionId find_current() {
  auto* find = find_for_this_task.load();
  Entry of_task = find ? find() : Entry{};
  return (of_task.order > of_this_thread.order ? of_task : of_this_thread).region;
}

}  // namespace vrampool::core::regions
