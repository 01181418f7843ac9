#include "process/reports.hpp"

#include "process/heirs.hpp"
#include "process/process.hpp"

namespace vrampool::core::reports {
namespace {

void let_go_of(std::optional<Stream> stream) {
  process.work_log.let_go_of(stream);
  process.for_each_pool([&](Pool& pool) { pool.forget_handle(stream); });
}

}  // namespace

void after_creating_stream(Stream stream) { heirs::after_creating(stream); }

void destroy_stream(Stream stream, const std::function<void()>& destroy) {
  let_go_of(stream);
  heirs::before_destroying(stream);
  process.captures().end_watched(stream, true, destroy);
}

void begin_capture(Stream stream, int device, uintptr_t context, const std::function<bool()>& begin) {
  // Neither can record an event once it has begun.
  process.work_log.let_go_of(std::nullopt);
  process.for_each_pool([](Pool& pool) { pool.fence_ahead(); });
  process.captures().begin_watched(stream, device, context, begin);
}

void end_capture(Stream stream, const std::function<void()>& end) {
  process.has_driver() ? process.captures().end_watched(stream, false, end) : end();
}

void before_ending_context() { let_go_of(std::nullopt); }

}  // namespace vrampool::core::reports
