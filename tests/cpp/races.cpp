// Eight threads use the core at once on the simulated device, and free each other's blocks. `make sanitize`
// builds this under the sanitizers.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "driver/simulated/simulated_driver.hpp"
#include "observe/recorder.hpp"
#include "process/process.hpp"

namespace {

using namespace vrampool::core;

constexpr int kThreads = 8, kSteps = 4000;
constexpr size_t kMostWaiting = 24;

struct Marked {
  Address start;
  size_t size;
  uint8_t value;
  Stream stream;
};

std::mutex mailbox_mutex;
std::vector<Marked> mailbox;

SimulatedDriver& device() { return static_cast<SimulatedDriver&>(process.driver()); }

void require(bool condition, const char* otherwise) {
  if (condition) return;
  std::fprintf(stderr, "races: %s\n", otherwise);
  std::abort();
}

void check_and_free(const Marked& block, StreamRef freeing) {
  DeviceScope scope(device(), 0);
  for (size_t offset : {size_t{0}, block.size / 2, block.size - 1}) {
    Work work{block.start};
    uint8_t seen = 0;
    device().copy(reinterpret_cast<Address>(&seen), block.start + offset, 1, block.stream);
    require(seen == block.value, "a block's bytes changed");
  }
  require(process.free(block.start, freeing), "a live block was not found");
}

void allocate_and_swap(std::mt19937& random, Stream stream) {
  using Life = StreamRef::Life;
  StreamRef ref{stream, std::array{Life::none, Life::passing, Life::lasting}[random() % 3]};
  Pool& pool = process.pool(std::array{Kind::device, Kind::device, Kind::pinned}[random() % 3], 0);
  auto size = static_cast<size_t>(std::exp2(std::uniform_real_distribution<>(0, 24)(random)));
  regions::set_for_this_thread(regions::enter(static_cast<RegionId>(random() % 3)));
  Marked block{pool.allocate({size, ref, 0}), size, static_cast<uint8_t>(random()), stream};
  for (size_t offset : {size_t{0}, size / 2, size - 1})
    (Work(), device().fill(block.start + offset, 1, block.value, stream));

  std::unique_lock lock(mailbox_mutex);
  if (mailbox.size() < kMostWaiting) return mailbox.push_back(block);
  std::swap(block, mailbox[random() % kMostWaiting]);
  lock.unlock();
  check_and_free(block, ref);
}

std::atomic<int> sleeps = 0;

void sleep_if_it_can(const std::vector<RegionId>& regions = {}) try {
  device().finish_all();
  process.sleep({.regions = regions, .timeout = Seconds(0.2)});
  ++sleeps;
} catch (const Error& error) {
  require(std::string_view(error.what()).starts_with("can't sleep"), error.what());
}

void meddle(std::mt19937& random, Stream stream) {
  Pool& pool = process.pool(random() % 2 ? Kind::device : Kind::pinned, 0);
  if (random() % 100 == 0) return sleep_if_it_can();
  if (random() % 50 == 0) return sleep_if_it_can({static_cast<RegionId>(1 + random() % 2)});
  switch (random() % 5) {
    case 0:
      return pool.trim(static_cast<Pool::Trim>(random() % 3));
    case 1:
      return require(pool.with_ledger([](Ledger& ledger) { return ledger.on_card(); }) <= pool.limit(),
                     "the limit was passed");
    case 2: {
      Recorder recorder("/dev/null", false, false, process.owners);
      process.add_observer(recorder);
      allocate_and_swap(random, stream);
      return process.remove_observer(recorder);
    }
    default:
      device().hold(stream, random() % 2);
  }
}

}  // namespace

int main() {
  setenv("VRAMPOOL_SIMULATED_MEMORY", "2GiB", 1);
  process.use_simulated_device();
  // Room for the most that can be live, with a page to spare at each block's ends.
  constexpr size_t kRoom = (kMostWaiting + kThreads) * 24 * kMiB;
  // So little of it is on the card that blocks move.
  process.pool(Kind::device, 0).set_limit(48 * kMiB);
  process.pool(Kind::device, 0).set_overflow_limit(kRoom);
  for (const char* name : {"one", "two"}) process.region_named(name);
  process.pool(Kind::pinned, 0).set_limit(3 * kRoom);  // and for backups

  std::vector<std::jthread> threads;
  for (int seed = 0; seed < kThreads; ++seed)
    threads.emplace_back([seed] {
      std::mt19937 random(seed);
      Stream stream = (DeviceScope(device(), 0), device().create_stream());
      for (int step = 0; step < kSteps; ++step) (random() % 16 ? allocate_and_swap : meddle)(random, stream);
    });
  threads.clear();

  sleep_if_it_can();
  require(sleeps > 0, "it never slept");
  require(process.pool(Kind::device, 0).statistics().paged_in > 0, "nothing came back");
  for (const Marked& block : mailbox) check_and_free(block, kOwnStream);
  process.for_each_pool([](Pool& pool) { pool.trim(Pool::Trim::all); });
  SimulatedDriver::Report report = device().report();
  require(report.violations.empty(), "memory was used in no order");
  require(report.mapped_bytes == 0, "memory is still mapped");
  std::puts("races: every block kept its bytes");
}
