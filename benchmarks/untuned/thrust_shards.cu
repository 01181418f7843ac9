// Shuffles the shards of a table, by giving each row a new key and sorting. It knows nothing of any pool.
// Prints a JSON line per round, with its seconds and a checksum of the rows' order.
#include <thrust/device_vector.h>
#include <thrust/inner_product.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <vector>

namespace {

constexpr int kShards = 12, kRows = 1 << 25, kRounds = 5, kThreads = 256;

struct Shard {
  thrust::device_vector<uint64_t> keys = thrust::device_vector<uint64_t>(kRows);
  thrust::device_vector<uint32_t> rows = thrust::device_vector<uint32_t>(kRows);
};

__global__ void rehash(uint64_t* keys, const uint32_t* rows) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  uint64_t key = (keys[index] + rows[index]) * 0x9e3779b97f4a7c15;
  keys[index] = key ^ (key >> 29);
}

uint32_t shuffle(Shard& shard) {
  rehash<<<kRows / kThreads, kThreads>>>(shard.keys.data().get(), shard.rows.data().get());
  thrust::stable_sort_by_key(shard.keys.begin(), shard.keys.end(), shard.rows.begin());
  thrust::counting_iterator<uint32_t> places(1);
  return thrust::inner_product(shard.rows.begin(), shard.rows.end(), places, uint32_t{0});
}

}  // namespace

int main() try {
  std::vector<Shard> shards(kShards);
  for (uint32_t number = 0; number < kShards; ++number)
    thrust::sequence(shards[number].rows.begin(), shards[number].rows.end(), number * kRows);
  for (int round = 0; round < kRounds; ++round) {
    auto start = std::chrono::steady_clock::now();
    uint32_t checksum = 0;
    for (Shard& shard : shards) checksum = 31 * checksum + shuffle(shard);
    std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    std::printf("{\"seconds\": %f, \"result\": %u}\n", taken.count(), checksum);
    std::fflush(stdout);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
