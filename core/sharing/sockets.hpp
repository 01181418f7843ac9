// Where a lender listens: on an abstract socket, for its own network namespace, and on a file for the others.
#pragma once

#include "sharing/wire.hpp"

namespace vrampool::core {

std::string socket_file_of(const std::string& lender);
// Without the file, if that can't be made.
std::vector<Descriptor> listen_as(const std::string& lender);
// The caller owns the socket. Or else an errno, negated: EPERM if the lender is another user's.
int connect_to(const std::string& lender);
// Removes the files of this user's lenders that were killed.
void sweep_socket_files();

}  // namespace vrampool::core
