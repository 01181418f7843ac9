#include "sharing/sockets.hpp"

#include <glob.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <memory>
#include <span>

namespace vrampool::core {
namespace {

std::string abstract_socket_of(const std::string& lender) { return '\0' + ("vrampool-" + lender); }

// -1 if the call failed, with its errno.
int socket_at(const std::string& name, int (*call)(int, const sockaddr*, socklen_t), int flags) {
  sockaddr_un address{AF_UNIX, {}};
  size_t size = offsetof(sockaddr_un, sun_path) + name.copy(address.sun_path, sizeof address.sun_path - 1);
  int made = checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0), "socket");
  if (call(made, reinterpret_cast<sockaddr*>(&address), static_cast<socklen_t>(size)) == 0) return made;
  int cause = errno;
  close(made);
  errno = cause;
  return -1;
}

// A stopped lender's backlog may be full, so it does not wait.
int connected_to(const std::string& name) { return socket_at(name, connect, SOCK_NONBLOCK); }

}  // namespace

std::string socket_file_of(const std::string& lender) { return "/dev/shm/vrampool-" + lender; }

std::vector<Descriptor> listen_as(const std::string& lender) {
  std::vector<Descriptor> listeners;
  auto listen_at = [&](const std::string& name) {
    int bound = socket_at(name, bind, 0);
    return bound >= 0 && listen(listeners.emplace_back(bound), SOMAXCONN) == 0;
  };
  checked(listen_at(abstract_socket_of(lender)) ? 0 : -1, "bind");
  sweep_socket_files();
  // Under its own name only once it answers, or another's sweep could take it.
  if (std::string draft = "/dev/shm/.vrampool-" + lender; listen_at(draft))
    rename(draft.c_str(), socket_file_of(lender).c_str());
  return listeners;
}

int connect_to(const std::string& lender) {
  int connected = connected_to(abstract_socket_of(lender));
  if (connected < 0 && errno == ECONNREFUSED) connected = connected_to(socket_file_of(lender));
  if (connected < 0) return -errno;
  return is_same_user(connected) ? connected : (close(connected), -EPERM);
}

void sweep_socket_files() {
  glob_t files{};
  std::unique_ptr<glob_t, decltype(&globfree)> found(&files, globfree);
  glob(socket_file_of("*").c_str(), GLOB_NOSORT, nullptr, &files);
  for (const char* file : std::span(files.gl_pathv, files.gl_pathc)) {
    struct stat facts{};
    if (lstat(file, &facts) != 0 || !S_ISSOCK(facts.st_mode) || facts.st_uid != geteuid()) continue;
    if (int connected = connected_to(file); connected >= 0)
      close(connected);
    else if (errno == ECONNREFUSED)
      unlink(file);
  }
}

}  // namespace vrampool::core
