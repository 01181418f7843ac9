// The cases in which the process or a region sleeps.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "starting.hpp"

inline void work_wakes_a_sleeper_and_queries_do_not() {
  start();
  Kernel kernel;
  CUstream stream = new_stream();
  CUdeviceptr block = ordered_block(24 * kMiB, stream), last = block + 24 * kMiB - 4;
  CUdeviceptr dropped = ordered_block(8 * kMiB, stream);
  kernel.write(last, 5, stream, kAWhile);
  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  CHECK(stats().reserved == 0 && stats().asleep == 32 * kMiB);

  unsigned type = 0;
  CUdeviceptr for_kernels = 0, base = 0;
  size_t size = 0, free = 0;
  SUCCEEDS(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, last));
  SUCCEEDS(cuPointerGetAttribute(&for_kernels, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, last));
  SUCCEEDS(cuMemGetAddressRange(&base, &size, last));
  CHECK(type == CU_MEMORYTYPE_DEVICE && for_kernels == last && base == block && size == 24 * kMiB);
  uint64_t id = 0;
  SUCCEEDS(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, last));
  SUCCEEDS(cuMemGetInfo(&free, &size));
  SUCCEEDS(cuMemFreeAsync(dropped, stream));
  SUCCEEDS(cuStreamSynchronize(stream));
  CHECK(stats().reserved == 0 && stats().asleep == 24 * kMiB);

  CHECK(word_at(last, stream) == 5 && stats().asleep == 0);
  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  kernel.write(block, 6, stream);
  CHECK(stats().asleep == 0 && word_at(block, stream) == 6 && word_at(last, stream) == 5);

  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  SUCCEEDS(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  kernel.write(block, 7, stream);
  CHECK(vrampool_sleep(nullptr, nullptr, 0) != VRAMPOOL_OK);
  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
  SUCCEEDS(cuStreamEndCapture(stream, &graph));
  SUCCEEDS(cuGraphInstantiate(&replay, graph, 0));
  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  SUCCEEDS(cuGraphLaunch(replay, stream));
  CHECK(word_at(block, stream) == 7);
}

inline void kernels_copies_fills_and_graphs_bring_sleeping_blocks_back() {
  constexpr size_t kSize = 8 * kMiB;
  const char* const region[] = {"weights", nullptr};
  start();
  Kernel kernel;
  CUstream stream = new_stream();
  SUCCEEDS(vrampool_region(region[0]));
  std::array<CUdeviceptr, 5> blocks;
  for (CUdeviceptr& block : blocks) kernel.write(block = pool_block(kSize, stream), 5, stream);
  SUCCEEDS(vrampool_region(nullptr));
  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
  SUCCEEDS(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  kernel.write(blocks[0] + 4, 6, stream);
  SUCCEEDS(cuMemcpyAsync(blocks[1] + 4, blocks[2], 4, stream));
  SUCCEEDS(cuMemsetD8Async(blocks[3] + 4, 1, 4, stream));
  SUCCEEDS(cuStreamEndCapture(stream, &graph));
  SUCCEEDS(cuGraphInstantiate(&replay, graph, 0));
  SUCCEEDS(cuGraphDestroy(graph));

  for (bool discards : {false, true}) {
    SUCCEEDS(vrampool_sleep(region, discards ? region : nullptr, 30));
    CHECK(stats().reserved == 0 && stats().asleep == 5 * kSize);
    kernel.write(blocks[0] + kSize - 4, 7, stream);
    CHECK(stats().asleep == 4 * kSize);
    SUCCEEDS(cuMemsetD8Async(blocks[1] + 8, 0, 4, stream));
    CHECK(stats().asleep == 3 * kSize);
    CHECK(word_at(blocks[2], stream) == (discards ? 0 : 5) && stats().asleep == 2 * kSize);

    SUCCEEDS(vrampool_sleep(region, discards ? region : nullptr, 30));
    SUCCEEDS(cuGraphLaunch(replay, stream));
    CHECK(stats().asleep == kSize && stats().reserved == 4 * kSize && stats().overflow == 0);
    CHECK(word_at(blocks[0] + 4, stream) == 6 && word_at(blocks[3] + 4, stream) == 0x01010101);
    CHECK(word_at(blocks[1] + 4, stream) == (discards ? 0 : 5));
  }
}

inline void a_graph_with_no_room_runs_where_its_blocks_sleep() {
  constexpr size_t kSize = 8 * kMiB;
  const char* const region[] = {"weights", nullptr};
  start();
  Kernel kernel;
  CUstream stream = new_stream();
  SUCCEEDS(vrampool_set_limit(VRAMPOOL_DEVICE, 0, 2 * kSize));
  SUCCEEDS(vrampool_region(region[0]));
  CUdeviceptr from = pool_block(kSize, stream), to = pool_block(kSize, stream);
  SUCCEEDS(vrampool_region(nullptr));
  // One is made while its blocks are on the card, and one while they are off it. Each then runs in both
  // places.
  std::vector<CUgraphExec> replays;
  for (bool is_on_card : {true, false, true}) {
    if (!is_on_card) SUCCEEDS(vrampool_sleep(region, nullptr, 30));
    CUdeviceptr crowd = is_on_card ? 0 : pool_block(2 * kSize, stream);
    CUgraph graph = nullptr;
    SUCCEEDS(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    SUCCEEDS(cuMemsetD8Async(from + 4, 2, kSize - 4, stream));
    SUCCEEDS(cuMemcpyAsync(to, from, kSize, stream));
    SUCCEEDS(cuStreamEndCapture(stream, &graph));
    SUCCEEDS(cuGraphInstantiate(&replays.emplace_back(), graph, 0));
    for (CUgraphExec replay : replays) {
      static uint32_t value = 0;
      for (CUdeviceptr word : {from, from + kSize - 4}) kernel.write(word, ++value, stream);
      SUCCEEDS(cuGraphLaunch(replay, stream));
      CHECK(word_at(to, stream) == value - 1 && word_at(to + kSize - 4, stream) == 0x02020202);
    }
    CHECK(stats().asleep == (is_on_card ? 0 : 2 * kSize));
    if (crowd) free_pool_block(crowd, stream);
  }
}

inline void a_provider_wakes_a_sleeper_and_a_tool_does_not() {
  using vrampool::core::Cost, vrampool::core::Demand, vrampool::core::process;
  start();
  static Kernel kernel;
  static CUstream stream = new_stream();
  static CUdeviceptr block = ordered_block(24 * kMiB, stream);
  uint32_t* tools_own = pinned_word();
  process.pressure.add({Cost::cache, [](const Demand&) { return kernel.write(block, 6, stream), false; }});
  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  {
    vrampool::core::OwnCall in_answer_to;
    kernel.write(reinterpret_cast<CUdeviceptr>(tools_own), 5, stream);
    SUCCEEDS(cuStreamSynchronize(stream));
    CHECK(*tools_own == 5 && process.residency.is_asleep());
  }
  vrampool::core::DeviceScope scope(process.driver(), 0);
  process.pressure.reclaim({0, Demand::kEverything, Cost::cache, true});
  CHECK(!process.residency.is_asleep());
  CHECK(word_at(block, stream) == 6);
}

inline void threads_work_while_another_sleeps() {
  start();
  Kernel kernel;
  std::atomic<int> sleeps = 0;
  std::vector<std::thread> threads;
  for (uint32_t thread = 0; thread < 8; ++thread)
    threads.emplace_back([&, thread] {
      enter_primary();
      CUstream stream = new_stream();
      CUdeviceptr kept = ordered_block(5 * kMiB, stream);
      kernel.write(kept, thread, stream);
      for (uint32_t round = 0; sleeps < 10; ++round) {
        size_t size = (round % 5 + 1) * (round % 2 ? kMiB : 512);
        CUdeviceptr block = round % 3 ? ordered_block(size, stream) : plain_block(size);
        kernel.write(block + size - 4, thread << 16 | round, stream);
        CHECK(word_at(block + size - 4, stream) == (thread << 16 | round) && word_at(kept, stream) == thread);
        SUCCEEDS(round % 3 ? cuMemFreeAsync(block, stream) : cuMemFree(block));
      }
    });
  for (; sleeps < 10; ++sleeps) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    SUCCEEDS(vrampool_sleep(nullptr, nullptr, 60));
  }
  for (std::thread& thread : threads) thread.join();
}

inline uint64_t buffer_id(CUdeviceptr block) {
  uint64_t id = 0;
  SUCCEEDS(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, block));
  return id;
}

inline void what_a_network_card_has_stays_through_a_sleep() {
  start();
  Kernel kernel;
  CUdeviceptr exported = pool_block(64 * kMiB), marked = pool_block(64 * kMiB), other = pool_block(64 * kMiB);
  for (CUdeviceptr block : {exported, marked, other}) kernel.write(block, 7, nullptr);
  int descriptor = -1;
  // Few machines allow it, and the caller then registers the memory in another way.
  cuMemGetHandleForAddressRange(&descriptor, exported + 4 * kMiB, 4 * kMiB,
                                CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  unsigned is_on = 1;
  SUCCEEDS(cuPointerSetAttribute(&is_on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, marked + 512));
  std::vector<uint64_t> ids{buffer_id(exported), buffer_id(marked), buffer_id(other)};
  auto immovable = [] {
    return vrampool::core::process.pool(vrampool::core::Kind::device, 0).statistics().immovable;
  };
  CHECK(immovable() == (std::map<std::string, size_t>{{"SYNC_MEMOPS", 64 * kMiB}, {"dma-buf", 64 * kMiB}}));

  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  CHECK(stats().asleep == 64 * kMiB && stats().in_use == 128 * kMiB);
  for (CUdeviceptr block : {exported, marked, other}) CHECK(word_at(block) == 7);
  CHECK(buffer_id(exported) == ids[0] && buffer_id(marked) == ids[1] && buffer_id(other) != ids[2]);

  for (CUdeviceptr block : {exported, marked}) free_pool_block(block);
  pool_block(64 * kMiB);
  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  CHECK(immovable().empty() && stats().reserved == 0);
}
