// unchanged_thrust ROUNDS KEYS...: makes, sorts and drops a vector. It knows nothing of any pool.
// Prints a JSON line per size, with the microseconds of each round but the first.
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <string>

namespace {

void make_sort_and_drop(int count) {
  thrust::device_vector<int> keys(count);
  thrust::sequence(keys.rbegin(), keys.rend());
  thrust::sort(keys.begin(), keys.end());
  if (keys[count / 3] != count / 3) throw std::runtime_error("the keys are not sorted");
}

void measure(int count, int rounds) {
  make_sort_and_drop(count);
  std::string times;
  for (int round = 0; round < rounds; ++round) {
    auto start = std::chrono::steady_clock::now();
    make_sort_and_drop(count);
    std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
    times += (round ? ", " : "") + std::to_string(taken.count());
  }
  std::printf("{\"keys\": %d, \"us\": [%s]}\n", count, times.c_str());
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 3) throw std::invalid_argument("usage: unchanged_thrust ROUNDS KEYS...");
  for (int i = 2; i < count; ++i) measure(std::stoi(arguments[i]), std::stoi(arguments[1]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
