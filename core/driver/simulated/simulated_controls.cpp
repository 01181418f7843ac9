// What tests do to the simulated device, beside the driver table.
#include <utility>

#include "driver/simulated/simulated_driver.hpp"

namespace vrampool::core {

auto SimulatedDriver::report() -> Report {
  Lock lock(mutex_);
  return {std::exchange(streams_.violations, {}),
          streams_.host_waits,
          streams_.stream_waits,
          failures_,
          hints_,
          memory_.mapped_bytes(),
          memory_.address_bytes(),
          static_cast<uint64_t>(bus_bytes_),
          seconds_of_work(),
          memory_.call_seconds,
          host_bytes_made_};
}

void SimulatedDriver::set_current_device(int device) {
  if (device < 0 || device >= devices_) refuse("there is no simulated device " + std::to_string(device));
  current_ = device;
  callers_context_ = {device};
}

uint32_t SimulatedDriver::create_context() {
  Lock lock(mutex_);
  unseen_contexts_.insert(last_context_ + 1);
  return ++last_context_;
}

void SimulatedDriver::destroy_context(uint32_t number) {
  Lock lock(mutex_);
  streams_.destroy({current_, number});
  if (callers_context_.number == number) callers_context_ = {current_};
}

Stream SimulatedDriver::create_own_stream(bool is_blocking) {
  Lock lock(mutex_);
  contexts_ |= uint64_t{1} << current_;
  return streams_.create(here(), is_blocking);
}

void SimulatedDriver::fail_calls(uint64_t skipped, uint64_t count, bool as_out_of_memory) {
  Lock lock(mutex_);
  calls_until_failure_ = skipped;
  failures_left_ = count;
  failure_ = as_out_of_memory ? VRAMPOOL_OUT_OF_MEMORY : VRAMPOOL_DRIVER_ERROR;
}

void SimulatedDriver::touch(const std::vector<std::pair<Address, size_t>>& arrays, double passes,
                            Stream stream) {
  Lock lock(mutex_);
  SimulatedStreams::Work work{{}, {}, {}, passes};
  for (auto [start, size] : arrays) work.accesses.push_back({start, size, true, {}});
  queue(stream, std::move(work));
}

std::vector<Address> SimulatedDriver::Kernel::arguments() const {
  std::vector<Address> words = arrays;
  words.insert(words.end(), stale.begin(), stale.end());
  words.insert(words.end(), {table, size, stride});
  return words;
}

// The table is read now, since the bytes that queued work may touch must be known.
void SimulatedDriver::launch(const Kernel& kernel, Stream stream) {
  Lock lock(mutex_);
  std::vector<Address> arrays = kernel.arrays;
  SimulatedStreams::Work work{{}, {}, kernel.arguments(), static_cast<double>(kernel.passes)};
  for (auto* entry = reinterpret_cast<const Address*>(kernel.table); entry; ++entry) {
    memory_.locate(reinterpret_cast<Address>(entry), sizeof *entry,
                   streams_.context_of(stream, here()).device);
    if (!*entry) break;
    arrays.push_back(*entry);
  }
  for (Address array : arrays) work.accesses.push_back({array, kernel.size, true, {}});
  work.run = [arrays, size = kernel.size, stride = kernel.stride] {
    for (Address array : arrays) {
      auto* bytes = reinterpret_cast<uint8_t*>(array);
      for (size_t at = 0; at < size - 1; at += stride) ++bytes[at];
      ++bytes[size - 1];
    }
  };
  queue(stream, std::move(work));
}

std::vector<Address> SimulatedDriver::arguments_of_graph(uint64_t graph) {
  Lock lock(mutex_);
  std::vector<Address> words;
  for (const auto& work : streams_.graph_work(graph))
    words.insert(words.end(), work.arguments.begin(), work.arguments.end());
  return words;
}

void SimulatedDriver::launch_graph(uint64_t graph, Stream stream) {
  Lock lock(mutex_);
  for (auto work : std::vector(streams_.graph_work(graph))) queue(stream, std::move(work));
}

}  // namespace vrampool::core
