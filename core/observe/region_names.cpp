#include "observe/region_names.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "base/error.hpp"
#include "base/sizes.hpp"

namespace vrampool::core::regions {
namespace {

constexpr size_t kMost = 256, kLongestName = 100;

std::mutex mutex;
std::atomic<size_t> count = 1;
std::atomic<uint64_t> entries = 0;
thread_local Entry of_this_thread;

// Never destroyed, since frees still arrive while a process exits.
std::string* const names = new std::string[kMost];

// Among the first so many.
size_t index_of(const std::string& name, size_t among) {
  return std::find(names + 1, names + among, name) - names;
}

}  // namespace

bool are_in_use = false;

RegionId named(const std::string& name) {
  if (name.empty() || name.size() > kLongestName) refuse("a region's name must have 1 to 100 bytes");
  if (std::ranges::any_of(name, [](unsigned char c) { return c < ' '; }))
    refuse("a region's name can't have control characters");
  std::lock_guard lock(mutex);
  size_t index = index_of(name, count);
  if (index == kMost) refuse("there are 255 regions already, which is the most: use a name again");
  if (index == count) {
    names[index] = name;
    ++count;
    std::atomic_ref<bool>{are_in_use}.store(true);
  }
  return static_cast<RegionId>(index);
}

RegionId known(const std::string& name) {
  size_t among = count;
  if (size_t index = index_of(name, among); index < among) return static_cast<RegionId>(index);
  std::string others;
  for (size_t index = 1; index < among; ++index) others += (index > 1 ? ", " : "") + in_quotes(names[index]);
  refuse("there is no region " + in_quotes(name) + ": " +
         (others.empty() ? "none has been entered yet" : "the regions are " + others));
}

const std::string& name(RegionId region) { return names[region]; }
bool any() { return count > 1; }

std::atomic<Entry (*)()> find_for_this_task = nullptr;

Entry enter(RegionId region) { return {region, ++entries}; }
Entry set_for_this_thread(Entry entry) { return std::exchange(of_this_thread, entry); }

RegionId current() {
  auto* find = any() ? find_for_this_task.load() : nullptr;
  Entry of_task = find ? find() : Entry{};
  return (of_task.order > of_this_thread.order ? of_task : of_this_thread).region;
}

}  // namespace vrampool::core::regions
