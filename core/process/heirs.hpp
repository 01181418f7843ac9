// A new stream that gets a destroyed one's handle also gets its blocks, as in CuPy's own cache. Otherwise
// they would wait for every stream, and a program that makes a stream for each request would grow for as long
// as any other stays busy. Unlike CuPy, this waits until the destroyed stream's work has finished.
#pragma once

#include "driver/driver.hpp"

namespace vrampool::core::heirs {

// A stream that the driver fails on still gives its blocks back after a fence.
void before_destroying(Stream stream) noexcept;
void after_creating(Stream stream) noexcept;

}  // namespace vrampool::core::heirs
