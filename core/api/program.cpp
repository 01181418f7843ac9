// What `vrampool run` does inside a process with no Python. The preloaded library calls these two by name,
// and src/vrampool/_run/launch.py sets the variables.
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "intercept/watch.hpp"
#include "neighbours/neighbourhood.hpp"
#include "observe/recorder.hpp"
#include "process/process.hpp"

namespace vrampool::core::watch {
namespace {

using environment::variable;

struct Run {
  pid_t process_id = getpid();
  std::string usage_file;
  Recorder* recorder = nullptr;
};
std::atomic<Run*> run = nullptr;

void begin() {
  environment::device_limit(0);  // refuses a bad one now, and not at each allocation
  process.require_watch();
  pool_everything();
  std::string idle_ms = variable("VRAMPOOL_RUN_SLEEPS_AFTER_MS");
  join_neighbours(
      variable("VRAMPOOL_RUN_SHARE").empty() ? std::nullopt : std::optional(true),
      idle_ms.empty() ? std::nullopt : std::optional(static_cast<double>(std::stoull(idle_ms)) / 1000));
  auto* begun = new Run{.usage_file = variable("VRAMPOOL_RUN_USAGE")};
  if (std::string stem = variable("VRAMPOOL_RUN_TRACE_STEM"); !stem.empty()) {
    std::string own = std::to_string(getpid());
    if (own != variable("VRAMPOOL_RUN_FIRST") || !variable("VRAMPOOL_RUN_IS_RECORDING").empty())
      stem += "." + own;
    begun->recorder = new Recorder(stem + variable("VRAMPOOL_RUN_TRACE_SUFFIX"), false, true, process.owners);
    process.add_observer(*begun->recorder);
  }
  run = begun;
}

}  // namespace

extern "C" void vrampool_begin_program() noexcept {
  [[maybe_unused]] static const bool has_tried = [] {
    try {
      begin();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "vrampool: process %d runs without the pool: %s\n", getpid(), error.what());
    }
    return true;
  }();
}

extern "C" void vrampool_end_program() noexcept try {
  Run* ended = run;
  if (!ended || process.is_forked()) return;
  append_usage(ended->usage_file, program_invocation_short_name);
  if (!ended->recorder || ended->process_id != getpid()) return;
  process.remove_observer(*ended->recorder);
  ended->recorder->finish();
} catch (const std::exception& error) {
  std::fprintf(stderr, "vrampool: %s\n", error.what());
}

}  // namespace vrampool::core::watch
