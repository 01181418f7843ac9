// Loops over driver calls at the addresses given. Each returns nanoseconds a turn, or minus an error code.
#include <chrono>
#include <cstddef>
#include <cstdint>

namespace {

using Launch = int (*)(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       unsigned shared_bytes, void* stream, void** arguments, void** extra);
using Allocate = int (*)(uint64_t* block, size_t bytes, void* stream);
using Free = int (*)(uint64_t block, void* stream);

template <class Turn>
double time_turns(int count, Turn turn) {
  auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < count; ++i)
    if (int error = turn()) return -error;
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / count;
}

}  // namespace

extern "C" double time_launches(int count, Launch launch, void* kernel, void* stream) {
  return time_turns(count, [&] { return launch(kernel, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr); });
}

extern "C" double time_pairs(int count, Allocate allocate, Free free, size_t bytes, void* stream) {
  return time_turns(count, [&] {
    uint64_t block;
    int error = allocate(&block, bytes, stream);
    return error ? error : free(block, stream);
  });
}
