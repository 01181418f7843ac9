// Writes a trace as the program runs. docs/traces.md has the format.
#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "observe/observer.hpp"

namespace vrampool::core {

class Recorder final : public Observer {
 public:
  struct Taken : Error {
    using Error::Error;
  };

  // With `lazily`, a process that never allocates leaves no file.
  Recorder(std::string path, bool with_lines, bool lazily, const Owners& owners);
  ~Recorder() override;

  // Throws if any row could not be written. False if there is no file.
  bool finish();

  bool wants_lines() const override { return with_lines_; }
  void allocated(const PoolEvent& event) noexcept override { add_row(Action::allocate, event); }
  void found(const PoolEvent& event) noexcept override { add_row(Action::allocate, event); }
  void freed(const PoolEvent& event) noexcept override { add_row(Action::free, event); }
  void failed(const PoolEvent& event) noexcept override { add_row(Action::failure, event); }
  void reserved(const PoolEvent& event) noexcept override { add_row(Action::reserved, event); }
  void slept(const PoolEvent& event) noexcept override { add_row(Action::sleep, event); }
  void woke(const PoolEvent& event) noexcept override { add_row(Action::wake, event); }
  void paged(const PoolEvent& event) noexcept override;

 private:
  enum class Action { allocate, free, failure, sleep, wake, reserved, paged_in, paged_out, paging_time };
  using Clock = std::chrono::steady_clock;

  uint64_t microseconds() const;
  void open();
  void add_row(Action action, const PoolEvent& event) noexcept;
  void format_row(Action action, const PoolEvent& event, uint64_t now);
  void add_paging_times();
  void unless_failed(auto action) noexcept;
  void keep_flushing();
  void flush();
  void stop();

  const std::string path_;
  const bool with_lines_;
  const Owners& owners_;
  const Clock::time_point began_ = Clock::now();

  std::mutex mutex_;
  std::condition_variable stopping_;
  std::thread flusher_;
  bool is_stopped_ = false;
  int file_ = -1;
  int error_ = 0;
  std::string rows_;
  uint64_t writes_ = 0;
  bool has_slept_ = false;
  PoolEvent last_total_{};
  std::map<int, double> unwritten_microseconds_;  // of paging, by device
};

}  // namespace vrampool::core
