// Programs that call the driver. The cases that run with WATCH=none too show that what they expect is the
// driver's own behaviour.
#include <thread>
#include <vector>

#include "late.hpp"
#include "pieces.hpp"
#include "sleeping.hpp"
#include "starting.hpp"

namespace {

void free_waits_for_the_device() {
  start();
  Kernel kernel;
  uint32_t* pinned = pinned_word();
  CUstream stream = new_stream();
  for (uint32_t value : {1, 2}) {
    CUdeviceptr block = plain_block(kMiB);
    CHECK((has_everything ? stats().in_use : outside()) == (is_watched ? kMiB : 0));
    kernel.write(reinterpret_cast<CUdeviceptr>(pinned), value, stream, kAWhile);
    SUCCEEDS(cuMemFree(block));
    CHECK(*pinned == value);
  }
}

void free_waits_beside_a_capture() {
  start();
  Kernel kernel;
  uint32_t* pinned = pinned_word();
  CUstream busy = new_stream(), capturing = new_stream();
  CUdeviceptr block = plain_block(8 * kMiB), kept = plain_block(4);
  kernel.write(reinterpret_cast<CUdeviceptr>(pinned), 7, busy, kAWhile);
  SUCCEEDS(cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_RELAXED));
  kernel.write(kept, 1, capturing);
  SUCCEEDS(cuMemFree(block));
  CHECK(*pinned == 7);
  CUgraph graph = nullptr;
  SUCCEEDS(cuStreamEndCapture(capturing, &graph));
}

void earlier_block_goes_to_the_driver() {
  start(false);
  CUdeviceptr early = plain_block(64 * kMiB);
  watch::pool_everything();
  CUdeviceptr late = plain_block(8 * kMiB);
  CHECK(outside() == 64 * kMiB && stats().in_use == 8 * kMiB);
  SUCCEEDS(cuMemFree(early));
  CHECK(outside() == 0 && stats().in_use == 8 * kMiB);
  CUdeviceptr base = 0;
  CHECK(cuMemGetAddressRange(&base, nullptr, early) != CUDA_SUCCESS);
  SUCCEEDS(cuMemFree(late));
}

void capture_outlasts_growth_and_trims() {
  start();
  Kernel kernel;
  CUstream stream = new_stream(), other = new_stream();
  CUdeviceptr word = plain_block(4);
  std::atomic<int> rounds = 0;
  std::atomic<bool> is_over = false;
  std::thread churn([&] {
    enter_primary();
    for (; !is_over; ++rounds) {
      free_pool_block(pool_block((rounds % 7 + 1) * 6 * kMiB, other), other);
      stats();
      SUCCEEDS(vrampool_free_unused(VRAMPOOL_DEVICE, 0));
    }
  });
  for (uint32_t value = 1; value <= 20; ++value) {
    SUCCEEDS(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (int until = rounds + 2; rounds < until;) std::this_thread::yield();
    kernel.write(word, value, stream);
    CUgraph graph = nullptr;
    CUgraphExec executable = nullptr;
    SUCCEEDS(cuStreamEndCapture(stream, &graph));
    SUCCEEDS(cuGraphInstantiate(&executable, graph, 0));
    SUCCEEDS(cuGraphLaunch(executable, stream));
    CHECK(word_at(word, stream) == value);
  }
  is_over = true;
  churn.join();
}

void graph_has_its_own_allocations() {
  start();
  Kernel kernel;
  CUstream stream = new_stream();
  CUdeviceptr result = plain_block(4);
  SUCCEEDS(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CUdeviceptr scratch = ordered_block(8 * kMiB, stream);
  kernel.write(scratch, 5, stream);
  SUCCEEDS(cuMemcpyAsync(result, scratch, 4, stream));
  SUCCEEDS(cuMemFreeAsync(scratch, stream));
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  SUCCEEDS(cuStreamEndCapture(stream, &graph));
  SUCCEEDS(cuGraphInstantiate(&executable, graph, 0));
  for (int replay = 0; replay < 3; ++replay) {
    CUdeviceptr bystander = ordered_block(8 * kMiB, stream);
    kernel.write(bystander, 9, stream);
    kernel.write(result, 0, stream);
    SUCCEEDS(cuGraphLaunch(executable, stream));
    CHECK(word_at(result, stream) == 5 && word_at(bystander, stream) == 9);
    SUCCEEDS(cuMemFreeAsync(bystander, stream));
  }
}

void ordered_blocks_keep_their_order() {
  start();
  Kernel kernel;
  CUstream first = new_stream(), second = new_stream();
  CUdeviceptr block = ordered_block(16 * kMiB, first);
  CHECK(stats().in_use == (is_watched ? 16 * kMiB : 0));
  kernel.write(block, 1, first, kAWhile);
  SUCCEEDS(cuMemFreeAsync(block, first));
  SUCCEEDS(cuStreamDestroy(first));
  block = ordered_block(16 * kMiB, second);
  kernel.write(block, 2, second);
  SUCCEEDS(cuCtxSynchronize());
  CHECK(word_at(block, second) == 2);
  SUCCEEDS(cuMemFree(block));
  CHECK(stats().in_use == 0);
}

void ordered_blocks_move_on_beside_a_busy_stream() {
  start();
  Kernel kernel;
  volatile uint32_t* has_ended = pinned_word();
  std::vector<CUstream> streams(8);
  for (CUstream& stream : streams) stream = new_stream();
  kernel.write(ordered_block(4, streams[0]), 0, streams[0]);
  kernel.write(reinterpret_cast<CUdeviceptr>(has_ended), 1, new_stream(), 25 * kAWhile);
  for (CUstream stream : streams) {
    CUdeviceptr block = ordered_block(64 * kMiB, stream);
    kernel.write(block, 1, stream);
    SUCCEEDS(cuMemFreeAsync(block, stream));
    SUCCEEDS(cuStreamSynchronize(stream));
  }
  CHECK(!*has_ended && stats().peak_reserved < 128 * kMiB);
}

void a_full_pool_makes_the_stream_wait_and_not_the_host() {
  setenv("VRAMPOOL_LIMIT", "64MiB", 1);
  start();
  Kernel kernel;
  volatile uint32_t* has_ended = pinned_word();
  CUstream first = new_stream(), second = new_stream();
  CUdeviceptr block = ordered_block(64 * kMiB, first);
  kernel.write(block, 1, first);
  kernel.write(reinterpret_cast<CUdeviceptr>(has_ended), 1, first, 10 * kAWhile);
  SUCCEEDS(cuMemFreeAsync(block, first));
  SUCCEEDS(cuMemFreeAsync(ordered_block(512, first), first));
  block = ordered_block(48 * kMiB, second);
  CHECK(!*has_ended);
  kernel.write(block, 2, second);
  CHECK(word_at(block, second) == 2 && *has_ended);
}

void use_a_context(uint32_t value) {
  Kernel kernel;
  CUdeviceptr block = plain_block(32 * kMiB), own = pool_block(8 * kMiB, new_stream());
  kernel.write(block, value, nullptr);
  CHECK(word_at(block) == value);
  CHECK(stats().in_use + outside() == 40 * kMiB);
  SUCCEEDS(vrampool_free(reinterpret_cast<void*>(own), nullptr, VRAMPOOL_NO_STREAM));
  kernel.write(block, 0, new_stream(), kAWhile / 10);
}

void destroyed_context_returns_its_blocks() {
  start();
  for (uint32_t life = 1; life <= 3; ++life) {
    CUcontext context = nullptr;
    SUCCEEDS(cuCtxCreate(&context, nullptr, 0, 0));
    use_a_context(life);
    SUCCEEDS(cuCtxDestroy(context));
    CHECK(stats().in_use + outside() == 0);
  }
  SUCCEEDS(vrampool_free_unused(VRAMPOOL_DEVICE, 0));
  CHECK(stats().reserved == 0);
}

void reset_returns_its_blocks() {
  start();
  for (uint32_t life = 1; life <= 3; ++life) {
    use_a_context(life);
    SUCCEEDS(cuDevicePrimaryCtxReset(0));
    enter_primary();
    CHECK(stats().in_use + outside() == 0);
  }
  SUCCEEDS(vrampool_free_unused(VRAMPOOL_DEVICE, 0));
  CHECK(stats().reserved == 0);
}

void bad_input_gets_the_drivers_codes() {
  start();
  CUdeviceptr start = 0, block = plain_block(kMiB), other = plain_block(kMiB);
  size_t pitch = 0;
  CUstream stream = new_stream();
  CHECK(cuMemAlloc(nullptr, 8) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemAlloc(&start, 0) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemAlloc(&start, size_t{1} << 50) == CUDA_ERROR_OUT_OF_MEMORY);
  CHECK(cuMemAllocPitch(&start, nullptr, 8, 8, 4) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemAllocPitch(&start, &pitch, 8, 8, 3) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemAllocAsync(nullptr, 8, stream) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuIpcGetMemHandle(nullptr, block) == CUDA_ERROR_INVALID_VALUE);
  SUCCEEDS(cuMemFree(0));
  CHECK(cuMemFree(reinterpret_cast<CUdeviceptr>(&start)) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemFree(block + 512) == CUDA_ERROR_INVALID_VALUE);
  SUCCEEDS(cuMemFree(block));
  CHECK(cuMemFree(block) == CUDA_ERROR_INVALID_VALUE);
  Kernel().write(other, 3, nullptr);
  CHECK(word_at(other) == 3);
  std::thread([&] { CHECK(cuMemAlloc(&start, 8) == CUDA_ERROR_INVALID_CONTEXT); }).join();
}

void queries_see_one_allocation() {
  start();
  plain_block(3000);
  CUdeviceptr rows = 0, block = plain_block(10 * kMiB + 512), found = 0;
  size_t size = 0, pitch = 0;
  SUCCEEDS(cuMemGetAddressRange(&found, &size, block + 9 * kMiB));
  CHECK(found == block && size == 10 * kMiB + 512);
  SUCCEEDS(cuPointerGetAttribute(&found, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, block + 5 * kMiB));
  SUCCEEDS(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, block + 5 * kMiB));
  CHECK(found == block && size == 10 * kMiB + 512);

  uint64_t first_id = 0, last_id = 0, next_id = 0;
  SUCCEEDS(cuPointerGetAttribute(&first_id, CU_POINTER_ATTRIBUTE_BUFFER_ID, block));
  SUCCEEDS(cuPointerGetAttribute(&last_id, CU_POINTER_ATTRIBUTE_BUFFER_ID, block + 10 * kMiB));
  SUCCEEDS(cuMemFree(block));
  SUCCEEDS(cuPointerGetAttribute(&next_id, CU_POINTER_ATTRIBUTE_BUFFER_ID, plain_block(10 * kMiB + 512)));
  CHECK(first_id == last_id && next_id != first_id);

  SUCCEEDS(cuMemAllocPitch(&rows, &pitch, 1000, 100, 4));
  CHECK(pitch == 1024);
  Kernel().write(rows + 99 * pitch + 996, 4, nullptr);
  CHECK(word_at(rows + 99 * pitch + 996) == 4);
}

void limit_is_the_size_of_the_card() {
  start();
  SUCCEEDS(vrampool_set_limit(VRAMPOOL_DEVICE, 0, 256 * kMiB));
  CUstream stream = new_stream();
  CUdeviceptr block = ordered_block(64 * kMiB, stream), more = 0;
  size_t free = 0, total = 0;
  SUCCEEDS(cuMemGetInfo(&free, &total));
  CHECK(free == 192 * kMiB && total == 256 * kMiB);
  CHECK(cuMemAllocAsync(&more, 200 * kMiB, stream) == CUDA_ERROR_OUT_OF_MEMORY);
  CHECK(cuMemAlloc(&more, 200 * kMiB) == (has_everything ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS));
  SUCCEEDS(cuMemFreeAsync(block, stream));
  SUCCEEDS(cuMemGetInfo(&free, &total));
  CHECK(free == 256 * kMiB);
}

void unused_memory_makes_room() {
  start(false);
  size_t free = 0, total = 0;
  auto fill_card = [&] {
    SUCCEEDS(vrampool_free_unused(VRAMPOOL_DEVICE, 0));
    SUCCEEDS(cuMemGetInfo(&free, &total));
    free_pool_block(pool_block(free - 16 * kMiB));
  };
  fill_card();
  SUCCEEDS(cuMemFree(plain_block(1024 * kMiB)));
  fill_card();
  CUcontext context = nullptr;
  SUCCEEDS(cuCtxCreate(&context, nullptr, 0, 0));
  SUCCEEDS(cuCtxDestroy(context));

  fill_card();
  size_t reserved = stats().reserved;
  CUdeviceptr hopeless = 0;
  CHECK(cuMemAlloc(&hopeless, total) == CUDA_ERROR_OUT_OF_MEMORY && stats().reserved == reserved);
}

void threads_share_the_pool() {
  start();
  Kernel kernel;
  std::vector<std::thread> threads;
  for (uint32_t thread = 0; thread < 4; ++thread)
    threads.emplace_back([&, thread] {
      enter_primary();
      for (uint32_t round = 0; round < 60; ++round) {
        CUstream stream = new_stream();
        size_t size = (round % 9 + 1) * (round % 2 ? kMiB : 512);
        CUdeviceptr block = round % 3 ? ordered_block(size, stream) : plain_block(size);
        kernel.write(block + size - 4, thread << 16 | round, stream);
        CHECK(word_at(block + size - 4, stream) == (thread << 16 | round));
        kernel.write(block, 0, stream);
        SUCCEEDS(round % 3 ? cuMemFreeAsync(block, stream) : cuMemFree(block));
        SUCCEEDS(cuStreamDestroy(stream));
      }
    });
  for (std::thread& thread : threads) thread.join();
  CHECK(stats().in_use + outside() == 0);
}

void a_detached_context_is_left_alone() {
  start();
  CUcontext own = nullptr;
  SUCCEEDS(cuCtxCreate(&own, nullptr, 0, 0));
  CUdeviceptr block = pool_block(8 * kMiB);
  Kernel().write(block, 1, nullptr);
  free_pool_block(block);
  stats();
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  SUCCEEDS(cuCtxDetach(own));
  free_pool_block(pool_block(16 * kMiB));
  SUCCEEDS(vrampool_free_unused(VRAMPOOL_DEVICE, 0));
  CHECK(stats().reserved == 0);
}

}  // namespace

#define CASE(name) {#name, name}

int main(int count, char** arguments) {
  return run_case(count, arguments,
                  {CASE(free_waits_for_the_device),
                   CASE(free_waits_beside_a_capture),
                   CASE(earlier_block_goes_to_the_driver),
                   CASE(capture_outlasts_growth_and_trims),
                   CASE(graph_has_its_own_allocations),
                   CASE(ordered_blocks_keep_their_order),
                   CASE(a_full_pool_makes_the_stream_wait_and_not_the_host),
                   CASE(ordered_blocks_move_on_beside_a_busy_stream),
                   CASE(destroyed_context_returns_its_blocks),
                   CASE(reset_returns_its_blocks),
                   CASE(bad_input_gets_the_drivers_codes),
                   CASE(queries_see_one_allocation),
                   CASE(limit_is_the_size_of_the_card),
                   CASE(unused_memory_makes_room),
                   CASE(threads_share_the_pool),
                   CASE(work_wakes_a_sleeper_and_queries_do_not),
                   CASE(threads_work_while_another_sleeps),
                   CASE(kernels_copies_fills_and_graphs_bring_sleeping_blocks_back),
                   CASE(a_graph_with_no_room_runs_where_its_blocks_sleep),
                   CASE(threads_launch_one_graph_in_pieces_beside_a_sleeper),
                   CASE(a_stage_ends_only_where_all_earlier_nodes_precede_all_later),
                   CASE(a_node_that_is_disabled_later_runs_in_no_piece_nor_after_a_sleep),
                   CASE(a_slow_graph_that_does_not_fit_runs_in_pieces_and_can_sleep),
                   CASE(a_provider_wakes_a_sleeper_and_a_tool_does_not),
                   CASE(a_late_start_beside_launches_can_sleep),
                   CASE(calls_of_many_kinds_meet_a_late_start),
                   CASE(what_a_network_card_has_stays_through_a_sleep),
                   CASE(a_detached_context_is_left_alone)});
}
