// Processes that are short on one card ask one at a time. Else two would put each other's neighbours to
// sleep, and each take half of the room. It is a lock on a file, which the system drops if its holder dies.
#pragma once

#include <memory>

#include "neighbours/folder.hpp"

namespace vrampool::core {

class Turn {
 public:
  // The threads of a process share it, since one may hold the GIL that another needs to end its turn.
  // Null if its holder shows no progress: the caller then goes on without.
  static std::shared_ptr<Turn> take(const Folder& folder, const std::string& card);

  explicit Turn(Descriptor file) : file_(std::move(file)) {}
  ~Turn();

  void show_progress() const;

 private:
  Descriptor file_;
};

}  // namespace vrampool::core
