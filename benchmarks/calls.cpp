// Times an allocation and its free through vrampool's C interface and through cudaMallocAsync. The two take
// turns in short rounds and swap places each round. Prints one JSON object per line, with every sample.
// Each argument is a file with a trace's steps.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sched.h>
#include <vrampool.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int kWarmUpRounds = 5;
constexpr int kRounds = 41, kRoundsOfTrace = 7;
constexpr int kCallsPerRound = 2000;
constexpr size_t kChurnBlocks = 300;
constexpr int kThreads = 8, kCrowd = 64;

[[noreturn]] void fail(const char* who, const char* why) {
  std::fprintf(stderr, "%s: %s\n", who, why);
  std::exit(1);
}

void check(cudaError_t error) {
  if (error != cudaSuccess) fail("CUDA runtime", cudaGetErrorString(error));
}

void check(CUresult error) {
  if (error != CUDA_SUCCESS) fail("CUDA driver", std::to_string(error).c_str());
}

void check(vrampool_status status) {
  if (status != VRAMPOOL_OK) fail("vrampool", vrampool_last_error());
}

struct Async {
  cudaStream_t stream;

  void* allocate(size_t size) const {
    void* block;
    check(cudaMallocAsync(&block, size, stream));
    return block;
  }
  void free(void* block) const { check(cudaFreeAsync(block, stream)); }
};

struct Pool {
  cudaStream_t stream;
  unsigned flags;
  int device;

  void* allocate(size_t size) const {
    void* block;
    check(vrampool_allocate(&block, size, VRAMPOOL_DEVICE, device, stream, flags, VRAMPOOL_DEFAULT_OWNER));
    return block;
  }
  void free(void* block) const { check(vrampool_free(block, stream, flags)); }
};

template <class Call>
double nanoseconds_per_call(Call call, int calls = kCallsPerRound) {
  check(cudaDeviceSynchronize());
  auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; i++) call(i);
  std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / calls;
}

std::string json_list(const std::vector<double>& samples) {
  std::string list;
  for (double sample : samples) list += (list.empty() ? "" : ", ") + std::to_string(sample);
  return "[" + list + "]";
}

// Each function times one round.
template <class PoolRound, class AsyncRound>
void compare(const char* stream, const std::string& load, PoolRound pool_round, AsyncRound async_round,
             int rounds = kRounds) {
  std::vector<double> pool, async;
  for (int round = 0; round < kWarmUpRounds + rounds; round++) {
    if (round == kWarmUpRounds) {
      pool.clear();
      async.clear();
    }
    if (round % 2 == 0) pool.push_back(pool_round());
    async.push_back(async_round());
    if (round % 2 == 1) pool.push_back(pool_round());
  }
  std::printf("{\"stream\": \"%s\", \"load\": \"%s\", \"vrampool_ns\": %s, \"async_ns\": %s}\n", stream,
              load.c_str(), json_list(pool).c_str(), json_list(async).c_str());
}

// The first size and its doublings, so many in all, in a shuffled order.
template <class Allocator>
auto in_turn(Allocator allocator, size_t first, int count) {
  std::vector<size_t> sizes(kCallsPerRound);
  for (int i = 0; i < kCallsPerRound; i++) sizes[i] = first << i * 7 % count;
  return [=] { return nanoseconds_per_call([&](int i) { allocator.free(allocator.allocate(sizes[i])); }); };
}

// A size of 0 frees the block.
struct TraceStep {
  uint64_t block, size;
};

template <class Allocator>
auto through_trace(Allocator allocator, const std::vector<TraceStep>& steps) {
  return [=, &steps] {
    std::vector<void*> blocks(steps.size() / 2);
    auto pass = [&](int) {
      for (auto [block, size] : steps)
        size ? void(blocks[block] = allocator.allocate(size)) : allocator.free(blocks[block]);
    };
    return nanoseconds_per_call(pass, 1) / blocks.size();
  };
}

// Keeps blocks of mixed sizes live, and replaces one at random per call. Every instance makes the same draws.
template <class Allocator>
class Churn {
 public:
  explicit Churn(Allocator allocator) : allocator_(allocator), live_(kChurnBlocks) {
    for (void*& block : live_) block = allocator_.allocate(random_size());
  }
  Churn(const Churn&) = delete;
  ~Churn() {
    for (void* block : live_) allocator_.free(block);
  }

  double operator()() {
    std::vector<Step> steps(kCallsPerRound);
    for (Step& step : steps) step = {random_() % kChurnBlocks, random_size()};
    return nanoseconds_per_call([&](int i) {
      void*& block = live_[steps[i].victim];
      allocator_.free(block);
      block = allocator_.allocate(steps[i].size);
    });
  }

 private:
  struct Step {
    size_t victim, size;
  };

  // 512 bytes to 16 MiB, with every power of two as likely as the next.
  size_t random_size() { return std::exp2(std::uniform_real_distribution<>(9, 24)(random_)); }

  Allocator allocator_;
  std::vector<void*> live_;
  std::mt19937 random_;
};

// Each allocator gets a thread. The time is the wall's, over the calls of all threads.
template <class Allocator>
auto in_threads(std::vector<Allocator> allocators, size_t size) {
  return [=] {
    std::atomic<size_t> ready = 0;
    std::atomic<bool> started = false;
    std::vector<std::thread> threads;
    for (Allocator allocator : allocators)
      threads.emplace_back([&, allocator] {
        check(cudaSetDevice(0));
        for (++ready; !started;) std::this_thread::yield();
        for (int i = 0; i < kCallsPerRound; i++) allocator.free(allocator.allocate(size));
      });
    while (ready < threads.size()) std::this_thread::yield();
    auto start = std::chrono::steady_clock::now();
    started = true;
    for (std::thread& thread : threads) thread.join();
    std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
    return elapsed.count() / (kCallsPerRound * threads.size());
  };
}

template <class Call>
void time_driver_call(const char* name, Call call) {
  std::vector<double> samples;
  for (int round = 0; round < kRounds; round++) samples.push_back(nanoseconds_per_call(call));
  std::printf("{\"driver_call\": \"%s\", \"ns\": %s}\n", name, json_list(samples).c_str());
}

// Looked up at run time, because not every toolkit has a libcuda to link against.
template <class Function>
Function* driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (!function) fail(name, dlerror());
  return reinterpret_cast<Function*>(function);
}

void time_stream_queries(cudaStream_t stream) {
  auto get_id = driver_function<decltype(cuStreamGetId)>("cuStreamGetId");
  auto is_capturing = driver_function<decltype(cuStreamIsCapturing)>("cuStreamIsCapturing");
  unsigned long long id;
  CUstreamCaptureStatus status;
  time_driver_call("cuStreamGetId", [&](int) { check(get_id(stream, &id)); });
  time_driver_call("cuStreamIsCapturing", [&](int) { check(is_capturing(stream, &status)); });
}

void keep_async_memory_cached() {
  cudaMemPool_t pool;
  uint64_t threshold = UINT64_MAX;
  check(cudaDeviceGetDefaultMemPool(&pool, 0));
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
}

cudaStream_t new_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

void compare_in_threads(const char* name, unsigned flags) {
  std::vector<Pool> pools;
  std::vector<Async> peers;
  for (int thread = 0; thread < kThreads; thread++) {
    pools.push_back({new_stream(), flags, 0});
    peers.push_back({pools.back().stream});
  }
  compare(name, "1 KiB", in_threads(pools, 1 << 10), in_threads(peers, 1 << 10));
}

void compare_on_trace(const std::filesystem::path& file) {
  std::vector<TraceStep> steps(file_size(file) / sizeof(TraceStep));
  std::ifstream(file, std::ios::binary).read(reinterpret_cast<char*>(steps.data()), file_size(file));
  cudaStream_t stream = new_stream();
  for (auto [name, flags] : {std::pair("no flag", 0), std::pair("stays alive", +VRAMPOOL_STREAM_STAYS_ALIVE)})
    compare(name, file.stem(), through_trace(Pool{stream, unsigned(flags), 0}, steps),
            through_trace(Async{stream}, steps), kRoundsOfTrace);
  check(vrampool_free_unused(VRAMPOOL_DEVICE, 0));
}

// Threads inherit the cores of the one that starts them.
void keep_to_two_cores() {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  for (int core = CPU_SETSIZE - 1; CPU_COUNT(&cores) > 2; core--) CPU_CLR(core, &cores);
  sched_setaffinity(0, sizeof cores, &cores);
}

// How many calls each of many threads gets through in a second.
void count_shares(Pool pool) {
  keep_to_two_cores();
  std::vector<double> shares(kCrowd);
  auto start = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  std::atomic<bool> stopped = false;
  std::vector<std::thread> threads;
  for (double& share : shares)
    threads.emplace_back([&] {
      std::this_thread::sleep_until(start);
      size_t calls = 0;
      for (; !stopped; calls++) pool.free(pool.allocate(1 << 10));
      share = calls;
    });
  std::this_thread::sleep_until(start + std::chrono::seconds(1));
  stopped = true;
  for (std::thread& thread : threads) thread.join();
  std::printf("{\"shares\": %s}\n", json_list(shares).c_str());
}

}  // namespace

int main(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  check(cudaSetDevice(0));
  keep_async_memory_cached();
  // A stream per case, so that a promise made in one cannot help another.
  const struct {
    const char* name;
    Pool pool;
  } cases[] = {
      {"legacy", {nullptr, 0, 0}},
      {"stays alive", {new_stream(), VRAMPOOL_STREAM_STAYS_ALIVE, 0}},
      {"no flag", {new_stream(), 0, 0}},
      {"legacy, current device", {nullptr, 0, VRAMPOOL_CURRENT_DEVICE}},
  };
  const struct {
    const char* name;
    size_t first;
    int count;
  } loads[] = {
      {"11 sizes", 512, 11}, {"6 large sizes", 2 << 20, 6}, {"1 KiB", 1 << 10, 1}, {"64 MiB", 64 << 20, 1}};
  for (auto [load, first, sizes] : loads)
    for (const auto& [name, pool] : cases)
      compare(name, load, in_turn(pool, first, sizes), in_turn(Async{pool.stream}, first, sizes));
  for (const auto& [name, pool] : cases) compare(name, "churn", Churn(pool), Churn(Async{pool.stream}));
  compare_in_threads("8 threads, stays alive", VRAMPOOL_STREAM_STAYS_ALIVE);
  compare_in_threads("8 threads, no flag", 0);
  time_stream_queries(new_stream());
  for (int file = 1; file < count; file++) compare_on_trace(arguments[file]);
  count_shares({new_stream(), VRAMPOOL_STREAM_STAYS_ALIVE, 0});
}
