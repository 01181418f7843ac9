// The books of one simulated card. Processes that name the same file share it, and so run out together.
// No lock guards the books, so a process that is stopped or killed at any moment holds nobody up.
#pragma once

#include <string>

#include "driver/driver.hpp"

namespace vrampool::core {

class SimulatedCard {
 public:
  // With no path, it is this process's own. A file keeps the size that its first user gave it.
  SimulatedCard(size_t total, const std::string& path);
  SimulatedCard(const SimulatedCard&) = delete;
  ~SimulatedCard();

  const std::string& uuid() const { return uuid_; }
  DeviceMemory memory() const;
  size_t own() const { return own_; }
  // False if the card has no such room.
  bool take(size_t bytes);
  void give_back(size_t bytes);

 private:
  struct Books;

  explicit SimulatedCard(size_t total);
  size_t used() const;
  void set_own(size_t bytes);

  size_t total_, own_ = 0;
  std::string uuid_;
  int file_ = -1;
  Books* books_ = nullptr;
  size_t seat_ = 0;
};

}  // namespace vrampool::core
