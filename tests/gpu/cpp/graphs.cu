// Captures on a non-blocking stream, in a program that only links the pool.
#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "../../cpp/cases.hpp"

namespace {

constexpr size_t kBlock = 4 * kMiB;

cudaStream_t stream = nullptr;

void* take(size_t size) {
  void* block = nullptr;
  SUCCEEDS(vrampool_allocate(&block, size, VRAMPOOL_DEVICE, 0, stream, 0, VRAMPOOL_DEFAULT_OWNER));
  return block;
}

void give_back(void* block) { SUCCEEDS(vrampool_free(block, stream, 0)); }
void trim() { SUCCEEDS(vrampool_free_unused(VRAMPOOL_DEVICE, 0)); }
void fill(void* block, char value) { SUCCEEDS(cudaMemsetAsync(block, value, kBlock, stream)); }
void copy(void* to, void* from) { SUCCEEDS(cudaMemcpyAsync(to, from, kBlock, cudaMemcpyDefault, stream)); }
void begin_capture() { SUCCEEDS(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)); }

bool holds_only(void* block, char value) {
  std::vector<char> bytes(kBlock);
  copy(bytes.data(), block);
  SUCCEEDS(cudaStreamSynchronize(stream));
  return std::all_of(bytes.begin(), bytes.end(), [&](char byte) { return byte == value; });
}

// The graph itself is destroyed, so only the executable holds its memory.
cudaGraphExec_t end_capture() {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  SUCCEEDS(cudaStreamEndCapture(stream, &graph));
  SUCCEEDS(cudaGraphInstantiate(&executable, graph, 0));
  SUCCEEDS(cudaGraphDestroy(graph));
  return executable;
}

// The driver tells of a graph's end from a thread of its own, a little later.
bool trims_to_nothing() {
  SUCCEEDS(cudaDeviceSynchronize());
  for (int attempt = 0; attempt < 1000; ++attempt) {
    trim();
    if (stats().reserved == 0) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

// The graph writes 1 to the temporary, and copies that to the result.
void check_replays(cudaGraphExec_t executable, void* result) {
  void* fresh = take(kBlock);
  fill(fresh, 2);
  trim();
  for (int replay = 0; replay < 3; ++replay) {
    fill(result, 0);
    SUCCEEDS(cudaGraphLaunch(executable, stream));
    CHECK(holds_only(result, 1));
  }
  CHECK(holds_only(fresh, 2));
  CHECK(stats().pending >= kBlock);

  SUCCEEDS(cudaGraphExecDestroy(executable));
  give_back(fresh);
  give_back(result);
  CHECK(trims_to_nothing());
}

void freed_temporary() {
  void* result = take(kBlock);
  begin_capture();
  void* temporary = take(kBlock);
  fill(temporary, 1);
  copy(result, temporary);
  give_back(temporary);
  check_replays(end_capture(), result);
}

void made_before_and_freed_during() {
  void *result = take(kBlock), *temporary = take(kBlock);
  give_back(take(kBlock));  // so that a trim has something to wait for
  begin_capture();
  fill(temporary, 1);
  copy(result, temporary);
  give_back(temporary);
  // Outside a capture, each of these would fence the whole device.
  trim();
  stats();
  check_replays(end_capture(), result);
}

void short_of_memory() {
  SUCCEEDS(vrampool_set_limit(VRAMPOOL_DEVICE, 0, 256 * kMiB));
  void* result = take(kBlock);
  give_back(take(200 * kMiB));
  begin_capture();
  void* large = nullptr;
  vrampool_status status =
      vrampool_allocate(&large, 240 * kMiB, VRAMPOOL_DEVICE, 0, stream, 0, VRAMPOOL_DEFAULT_OWNER);
  CHECK(status == VRAMPOOL_OK || status == VRAMPOOL_OUT_OF_MEMORY);
  fill(result, 1);
  SUCCEEDS(cudaGraphLaunch(end_capture(), stream));
  CHECK(holds_only(result, 1) && stats().peak_reserved <= 256 * kMiB);
}

void abandoned() {
  begin_capture();
  void* block = take(64 * kMiB);
  fill(block, 1);
  give_back(block);
  // Forbidden during a capture, so it spoils this one.
  CHECK(cudaStreamSynchronize(stream) != cudaSuccess);
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(stream, &graph) != cudaSuccess);
  cudaGetLastError();
  CHECK(trims_to_nothing());
  freed_temporary();
}

}  // namespace

int main(int count, char** arguments) {
  SUCCEEDS(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return run_case(count, arguments,
                  {{"freed_temporary", freed_temporary},
                   {"made_before_and_freed_during", made_before_and_freed_during},
                   {"short_of_memory", short_of_memory},
                   {"abandoned", abandoned}});
}
