// The cases in which the watch starts while other threads use the driver.
#pragma once

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "starting.hpp"

inline void a_late_start_beside_launches_can_sleep() {
  SUCCEEDS(cuInit(0));
  enter_primary();
  Kernel kernel;
  auto fill = std::make_unique<decltype(&cuMemsetD8Async)>();
  SUCCEEDS(cuGetProcAddress("cuMemsetD8Async", reinterpret_cast<void**>(fill.get()), 12000, 0, nullptr));
  std::atomic<int> launches = 0;
  std::atomic<bool> has_started = false;
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 4; ++thread)
    threads.emplace_back([&] {
      enter_primary();
      CUstream stream = new_stream();
      CUdeviceptr own = plain_block(4);
      uint32_t value = 0;
      do kernel.write(own, ++value, stream), ++launches;
      while (!has_started);
      CHECK(word_at(own, stream) == value);
    });
  while (launches < 100) std::this_thread::yield();
  CUdeviceptr block = pool_block(8 * kMiB);
  has_started = true;
  for (std::thread& thread : threads) thread.join();

  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  CHECK(stats().reserved == 0);
  SUCCEEDS((*fill)(block, 7, 4, nullptr));
  CHECK(word_at(block) == 0x07070707);
  // Nobody has asked for those to be pooled.
  size_t before = outside();
  ordered_block(kMiB, nullptr);
  CHECK(stats().in_use == 8 * kMiB && outside() == before + kMiB);
}

inline void calls_of_many_kinds_meet_a_late_start() {
  SUCCEEDS(cuInit(0));
  CUcontext context = enter_primary();
  Kernel kernel;
  const std::function<void(CUdeviceptr&, CUstream&)> uses[] = {
      [&](CUdeviceptr own, CUstream stream) {
        kernel.write(own, 5, stream);
        CHECK(word_at(own, stream) == 5);
      },
      [](CUdeviceptr own, CUstream stream) {
        SUCCEEDS(cuMemsetD8Async(own, 7, 4, stream));
        CHECK(word_at(own, stream) == 0x07070707);
      },
      [](CUdeviceptr, CUstream) { SUCCEEDS(cuMemFree(plain_block(kMiB))); },
      [](CUdeviceptr& own, CUstream) {
        SUCCEEDS(cuMemFree(own));
        own = plain_block(4);
      },
      [](CUdeviceptr, CUstream stream) { SUCCEEDS(cuMemFreeAsync(ordered_block(kMiB, stream), stream)); },
      [](CUdeviceptr, CUstream) { SUCCEEDS(cuMemFreeHost(pinned_word())); },
      [](CUdeviceptr, CUstream& stream) {
        SUCCEEDS(cuStreamDestroy(stream));
        stream = new_stream();
      },
      [](CUdeviceptr own, CUstream) {
        CUdeviceptr base = 0;
        size_t size = 0, free = 0;
        SUCCEEDS(cuMemGetAddressRange(&base, &size, own));
        SUCCEEDS(cuMemGetInfo(&free, &size));
        CHECK(base == own && free <= size);
      }};
  // Relaxed, so that only a hook can order an idle thread's next call after the start, and the thread
  // sanitizer says so in every run if it doesn't.
  std::atomic<bool> has_started = false;
  auto is_early = [&] { return std::this_thread::yield(), !has_started.load(std::memory_order_relaxed); };
  std::atomic<size_t> ready = 0;
  std::vector<std::thread> threads;
  for (const auto& use : uses)
    for (bool works_meanwhile : {false, true})
      threads.emplace_back([&, works_meanwhile] {
        SUCCEEDS(cuCtxSetCurrent(context));
        CUstream stream = new_stream();
        CUdeviceptr own = plain_block(4);
        for (++ready; is_early();)
          if (works_meanwhile) use(own, stream);
        use(own, stream);
      });
  while (ready < threads.size()) std::this_thread::yield();
  CUdeviceptr block = pool_block(8 * kMiB);
  has_started.store(true, std::memory_order_relaxed);
  for (std::thread& thread : threads) thread.join();

  kernel.write(block, 9, nullptr);
  CHECK(word_at(block) == 9 && stats().in_use == 8 * kMiB);
}
