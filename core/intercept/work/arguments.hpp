// Finds the addresses among a kernel's arguments, and those of a graph's nodes.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

// Empty unless they come as one buffer, as NCCL's do.
std::span<const Address> arguments_in(void** extra);
// `function` may be a CUkernel too.
void name_arguments(Names& names, CUfunction function, void** arguments, void** extra);
// Some have been unloaded, so their handles may come to mean others.
void forget_kernels();

// Of an executable graph, as its nodes were last set.
void name_graph(Names& names, CUgraphExec graph);
// None if it has done nothing, since the graph is better launched whole.
std::optional<CUresult> launch_in_pieces(CUgraphExec graph, Stream stream);

}  // namespace vrampool::core::watch
