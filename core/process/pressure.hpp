// The one way to ask the process for memory back. Whoever keeps some beside the pools is a provider.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "pool/setting.hpp"

namespace vrampool::core {

class Process;

struct Demand {
  static constexpr int kEveryDevice = -1;
  static constexpr size_t kEverything = SIZE_MAX;

  int device;
  size_t bytes;
  Cost dearest;
  // A pool asks in the middle of some library's call. Anyone else can be told of a provider's failure.
  bool is_shortage;
  bool is_for_backup = false;  // so only what would be copied counts
};

struct Provider {
  Cost cost;
  // Runs outside every lock of the core, on any thread. False if asking again now would be no use, so a
  // last resort says true only if it gave something.
  std::function<bool(const Demand&)> give;
  bool holds_blocks = false;  // its cache lies in the pool, and not beside it
};

class Pressure {
 public:
  explicit Pressure(Process& process) : process_(process) {}

  // Set while a library's own call to the driver is served. Finalisers may need the locks that it holds.
  static inline thread_local bool spares_garbage = false;

  // A provider is never destroyed, since another thread may be asking it.
  Provider& add(Provider provider);
  void remove(Provider& provider);

  // Asks the providers, cheapest first, until the device's pools and the card have gained the bytes.
  // Returns what they gained, or 0 for a demand of everything, which is not measured. A last resort is
  // asked alone, and counts as having given all or nothing.
  size_t reclaim(const Demand& demand);

  // Set by the Python module.
  std::atomic<std::string (*)(Kind, int, size_t)> leftover_finder = nullptr;
  // See PoolSetting. Nothing unless this thread has asked the providers, which a request with a fallback
  // does not, so that it still fails quickly.
  static std::string name_leftovers(Kind kind, int device, size_t least) noexcept;

 private:
  static constexpr size_t kMostProviders = 32;
  static inline thread_local bool has_asked_ = false;

  bool ask_last_resort(const Demand& demand);
  bool is_safe(Cost cost) const;
  size_t spare_on(int device) const;

  Process& process_;
  std::atomic<Provider*> providers_[kMostProviders] = {};
};

}  // namespace vrampool::core
