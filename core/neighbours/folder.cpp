#include "neighbours/folder.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>

#include "base/environment.hpp"

namespace vrampool::core {
namespace {

// Containers that share the folder may each have a process with the same id.
unsigned long own_pid_space() {
  struct stat facts{};
  return stat("/proc/self/ns/pid", &facts) == 0 ? facts.st_ino : 0;
}

Descriptor new_socket() {
  return Descriptor(checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket"));
}

}  // namespace

std::optional<Folder> Folder::open(bool may_create) {
  std::optional<std::string> path = environment::neighbours_folder();
  if (!path) return std::nullopt;
  while (path->size() > 1 && path->ends_with('/')) path->pop_back();  // or a link would be followed
  auto refuse_as = [&](const std::string& cause) {
    refuse("can't meet other processes in " + *path + ": " + cause +
           ". Set VRAMPOOL_NEIGHBOURS to another folder, or to 0");
  };
  if (may_create && mkdir(path->c_str(), 0700) != 0 && errno != EEXIST) refuse_as(std::strerror(errno));
  int number = ::open(path->c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (number < 0 && errno == ENOENT && !may_create) return std::nullopt;
  if (number < 0)
    refuse_as(errno == ENOTDIR || errno == ELOOP ? "it is a link or a file" : std::strerror(errno));
  Descriptor descriptor(number);
  struct stat facts{};
  checked(fstat(descriptor, &facts), "fstat");
  if (facts.st_uid != geteuid()) refuse_as("another user owns it");
  if (facts.st_mode & (S_IWGRP | S_IWOTH)) refuse_as("other users can write to it");
  return Folder(*path, std::move(descriptor));
}

std::vector<Door> Folder::doors() const {
  int number = checked(openat(descriptor_, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC), "open");
  std::unique_ptr<DIR, int (*)(DIR*)> entries(fdopendir(number), closedir);
  if (!entries) close(number);
  std::vector<Door> found;
  unsigned long own_space = own_pid_space();
  while (const dirent* entry = entries ? readdir(entries.get()) : nullptr) {
    int pid = 0, end = 0;
    unsigned long space = 0;
    std::sscanf(entry->d_name, "%9d-%19lu-%*u.socket%n", &pid, &space, &end);
    if (end > 0 && entry->d_name[end] == 0 && (pid != getpid() || space != own_space))
      found.push_back({entry->d_name, pid, space == own_space});
  }
  return found;
}

// An address holds 107 bytes, so a longer path goes by way of the descriptor.
template <class Call>
int Folder::with_address(const std::string& name, Call call) const {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  std::string path = path_ + "/" + name;
  if (path.size() >= sizeof address.sun_path)
    path = "/proc/self/fd/" + std::to_string(descriptor_) + "/" + name;
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return call(reinterpret_cast<const sockaddr*>(&address), socklen_t{sizeof address});
}

std::optional<Descriptor> Folder::connect(const Door& door) const {
  Descriptor socket = new_socket();
  int failure =
      with_address(door.name, [&](auto... address) { return ::connect(socket, address...) ? errno : 0; });
  if (failure == EAGAIN) return std::nullopt;
  if (failure == ECONNREFUSED) remove_if_old(door.name);
  if (failure || !own_user_behind(socket)) throw Hangup();
  return socket;
}

// A process that is killed leaves its socket behind. A new one refuses too, until it has begun to listen.
void Folder::remove_if_old(const std::string& name) const {
  constexpr time_t kSeconds = 60;
  struct stat facts{};
  if (fstatat(descriptor_, name.c_str(), &facts, AT_SYMLINK_NOFOLLOW) == 0 && S_ISSOCK(facts.st_mode) &&
      time(nullptr) - facts.st_mtime > kSeconds)
    remove(name);
}

std::pair<Descriptor, std::string> Folder::listen() const {
  constexpr int kQueue = 128;
  // Nobody else would sweep up on a machine where no process is ever short. Only the dead are called.
  for (const Door& door : doors())
    if (door.is_in_our_space && kill(door.pid, 0) != 0) ignoring_failure([&] { connect(door); });
  flock(descriptor_, LOCK_SH | LOCK_NB);  // systemd's cleaner of /tmp spares a folder that is locked

  std::string name = std::to_string(getpid()) + "-" + std::to_string(own_pid_space()) + "-" +
                     std::to_string(std::random_device()()) + ".socket";
  Descriptor socket = new_socket();
  checked(with_address(name, [&](auto... address) { return bind(socket, address...); }), "bind");
  checked(::listen(socket, kQueue), "listen");
  return {std::move(socket), name};
}

bool Folder::has(const std::string& name) const { return faccessat(descriptor_, name.c_str(), F_OK, 0) == 0; }

void Folder::remove(const std::string& name) const noexcept {
  if (descriptor_.is_intact()) unlinkat(descriptor_, name.c_str(), 0);
}

Descriptor Folder::open_file(const std::string& name) const {
  return Descriptor(
      checked(openat(descriptor_, name.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600), "open"));
}

}  // namespace vrampool::core
