#include "driver/page_plans.hpp"

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/environment.hpp"
#include "base/sizes.hpp"

namespace vrampool::core {
namespace {

// Best first. Without a descriptor no tensor reaches another process, so that goes last.
constexpr PageTraits kSteps[] = {{.descriptor = true, .rdma = true, .fabric = true},
                                 {.descriptor = true, .rdma = true, .fabric = false},
                                 {.descriptor = true, .rdma = false, .fabric = true},
                                 {.descriptor = true, .rdma = false, .fabric = false},
                                 {.descriptor = false, .rdma = true, .fabric = false},
                                 {.descriptor = false, .rdma = false, .fabric = false}};

// Addresses per byte of the device. Room to spare keeps a long gap at hand after trims have cut the range up.
constexpr size_t kAddressesPerByte[] = {4, 2, 1};

// The step that failed first is the one to report.
auto undo_with(auto action) {
  return Finally{[=] { ignoring_failure(action); }};
}

std::string name_of(PageTraits traits) {
  std::string text;
  auto add = [&](bool has, const char* name) {
    text += !has ? "" : (text.empty() ? "" : ", ") + std::string(name);
  };
  add(traits.descriptor, "file descriptors");
  add(traits.rdma, "RDMA");
  add(traits.fabric, "fabric handles");
  return text.empty() ? "a plain page" : "a page for " + text;
}

// 0 if there are too few. Scattered pages are of use only with addresses left over to stitch them at.
size_t probe_addresses(Driver& driver, size_t capacity, size_t page_size, PagePlan& plan) {
  for (size_t factor : kAddressesPerByte) {
    size_t size = capacity * factor;
    try {
      Address home = driver.reserve_addresses(size, page_size);
      auto free_home = undo_with([&] { driver.free_addresses(home, size); });
      driver.free_addresses(driver.reserve_addresses(capacity, page_size), capacity);
      return size;
    } catch (const Error& error) {
      plan.refusals.push_back(format_size(size + capacity) + " of addresses: " + error.what());
    }
  }
  return 0;
}

void try_page(Driver& driver, int device, size_t size, PageTraits traits, const PageMaker& make_page) {
  Address start = driver.reserve_addresses(size, size);
  auto free_addresses = undo_with([&] { driver.free_addresses(start, size); });
  PageHandle page = make_page(traits);
  auto release = undo_with([&] { driver.release_page(page); });
  driver.map(start, size, page);
  auto unmap = undo_with([&] { driver.unmap(start, size); });
  driver.open(start, size, {&device, 1});
}

// Of devices that lack a peer. The first claim stands.
enum class Claim { none, pages, plain_copies };
std::atomic<Claim> first_claim = Claim::none;

bool claim(Claim wanted) {
  Claim first = Claim::none;
  return first_claim.compare_exchange_strong(first, wanted) || first == wanted;
}

bool lacks_a_peer(Driver& driver, int device) {
  for (int other = 0; other < driver.device_count(); ++other)
    if (other != device && !(driver.can_reach(device, other) && driver.can_reach(other, device))) return true;
  return false;
}

}  // namespace

void require_plain_copies() {
  if (environment::insists_on_pages() || claim(Claim::plain_copies)) return;
  refuse(
      "its copies between GPUs with no peer access would fail on the pages that the pool has mapped already. "
      "Put it on the pool before the first allocation, or set VRAMPOOL_MAPPING=pages if it copies nothing "
      "between GPUs");
}

const PagePlan& PagePlans::of(Driver& driver, int device, const std::function<PagePlan()>& probe) {
  std::lock_guard lock(mutex_);
  if (auto known = plans_.find(device); known != plans_.end()) return known->second;
  PagePlan plan = probe();
  if (plan.addresses > 0 && lacks_a_peer(driver, device) && !claim(Claim::pages)) {
    plan.addresses = 0;
    plan.refusals.emplace_back(
        "pages: CuPy, Numba, RMM and cuda.core can't copy them to a GPU with no peer access");
  }
  return plans_.emplace(device, std::move(plan)).first->second;
}

PagePlan probe_pages(Driver& driver, int device, size_t page_size, PageTraits advertised,
                     const PageMaker& make_page) {
  PagePlan plan;
  size_t capacity = round_up(driver.total_memory(device), page_size);
  size_t addresses = probe_addresses(driver, capacity, page_size, plan);
  if (addresses == 0) return plan;

  std::vector<PageTraits> tried;
  for (PageTraits step : kSteps) {
    PageTraits traits{step.descriptor && advertised.descriptor, step.rdma && advertised.rdma,
                      step.fabric && advertised.fabric};
    if (std::ranges::count(tried, traits)) continue;
    try {
      try_page(driver, device, page_size, traits, make_page);
      plan.traits = traits;
      plan.addresses = addresses;
      break;
    } catch (const Error& error) {
      if (error.status == VRAMPOOL_OUT_OF_MEMORY) throw;
      plan.refusals.push_back(name_of(traits) + ": " + error.what());
      tried.push_back(traits);
    }
  }
  return plan;
}

}  // namespace vrampool::core
