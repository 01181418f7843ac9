// Who made a call: the shared object or program nearest up the stack, passing over CUDA's runtime.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

// Never destroyed.
class Asker {
 public:
  explicit Asker(std::string its_name);

  const std::string name;
  // Its memory goes to network cards, other ranks or the driver's own internals, which know only the
  // driver's.
  const bool needs_the_driver;
  // Its memory belongs to handles that the whole process uses.
  const bool stays_out_of_regions;
  // A profiler or sanitizer.
  const bool is_a_tool;

  Owner owner();

 private:
  std::atomic<int> owner_ = -1;
};

Asker& asker_of(const Call& call);

}  // namespace vrampool::core::watch
