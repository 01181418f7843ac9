// What the watch reports of streams, captures and contexts, on a GPU and on the simulated device alike. Those
// that take a function make the program's own call with it.
#pragma once

#include "driver/driver.hpp"

namespace vrampool::core::reports {

// A new stream that gets a destroyed one's handle also gets its blocks, once that one's work has finished.
// Else a program that makes a stream for each request would grow for as long as any other stays busy.
void after_creating_stream(Stream stream) noexcept;
void destroy_stream(Stream stream, const std::function<void()>& destroy);
// `begin` says whether it succeeded.
void begin_capture(Stream stream, int device, uintptr_t context, const std::function<bool()>& begin);
void end_capture(Stream stream, const std::function<void()>& end);
// Its streams die with it.
void before_ending_context();

}  // namespace vrampool::core::reports
