// Records 100,000 kernels on each of two devices, which each read over the bus for less than a microsecond.
#include <filesystem>

#include "observe/recorder.hpp"

using namespace vrampool::core;

int main(int, char** arguments) {
  Owners owners;
  Recorder recorder(arguments[1], false, false, owners);
  auto header_size = std::filesystem::file_size(arguments[1]);
  for (int kernel = 0; kernel < 100'000; ++kernel) {
    // The rows must come while the program runs, or a crash would lose them all.
    while (kernel == 100 && std::filesystem::file_size(arguments[1]) == header_size)
      std::this_thread::yield();
    for (int device : {0, 1})
      recorder.paged({.kind = Kind::device, .device = device, .paging = {.seconds = 0.25e-6 * (1 + device)}});
  }
  recorder.finish();
}
