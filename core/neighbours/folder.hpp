// Where the processes of one user meet: a folder that nobody else can write, with a socket for each.
#pragma once

#include <sys/types.h>

#include "sharing/wire.hpp"

namespace vrampool::core {

// A socket's name says whose it is, so that even a process that is stopped can be named.
struct Door {
  std::string name;
  pid_t pid;             // as it knows itself
  bool is_in_our_space;  // of process ids
};

class Folder {
 public:
  // None if this process is to run alone, or the folder is missing and not to be made. Refuses an unsafe one.
  static std::optional<Folder> open(bool may_create);

  // Of the other processes.
  std::vector<Door> doors() const;
  // Does not block. Throws Hangup if nobody listens there, or another user does. None if its queue is full.
  std::optional<Descriptor> connect(const Door& door) const;
  // The socket, which does not block, and its name.
  std::pair<Descriptor, std::string> listen() const;
  bool has(const std::string& name) const;
  void remove(const std::string& name) const noexcept;
  Descriptor open_file(const std::string& name) const;

 private:
  Folder(std::string path, Descriptor descriptor)
      : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  template <class Call>
  int with_address(const std::string& name, Call call) const;
  void remove_if_old(const std::string& name) const;

  std::string path_;
  Descriptor descriptor_;
};

}  // namespace vrampool::core
