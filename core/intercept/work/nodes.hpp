// Finds the addresses in a graph's nodes, and in the parameters that describe them.
#pragma once

#include "intercept/work/arguments.hpp"

namespace vrampool::core::watch {

inline std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  size_t count = 0;
  cu().GraphGetNodes.or_throw(graph, nullptr, &count);
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) cu().GraphGetNodes.or_throw(graph, nodes.data(), &count);
  return nodes;
}

template <class Parameters>
void name_parameters(Names& names, const Parameters* parameters) {
  names.scan(parameters, sizeof *parameters);
}

inline void name_parameters(Names& names, const CUDA_KERNEL_NODE_PARAMS_v2* kernel) {
  CUfunction function = kernel->func ? kernel->func : reinterpret_cast<CUfunction>(kernel->kern);
  name_arguments(names, function, kernel->kernelParams, kernel->extra);
}

inline void name_parameters(Names& names, const CUDA_KERNEL_NODE_PARAMS_v1* kernel) {
  name_arguments(names, kernel->func, kernel->kernelParams, kernel->extra);
}

inline void name_parameters(Names& names, const CUDA_BATCH_MEM_OP_NODE_PARAMS* batch) {
  names.scan(batch->paramArray, batch->count * sizeof *batch->paramArray);
}

inline void name_node(Names& names, CUgraphNode node);

inline void name_parameters(Names& names, const CUgraph_st* child) {
  for (CUgraphNode node : nodes_of(const_cast<CUgraph>(child))) name_node(names, node);
}

inline void name_parameters(Names& names, const CUgraphNodeParams* node) {
  if (node->type == CU_GRAPH_NODE_TYPE_KERNEL)
    name_parameters(names, reinterpret_cast<const CUDA_KERNEL_NODE_PARAMS_v2*>(&node->kernel));
  else if (node->type == CU_GRAPH_NODE_TYPE_GRAPH)
    name_parameters(names, node->graph.graph);
  else if (node->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP)
    names.scan(node->memOp.paramArray, node->memOp.count * sizeof *node->memOp.paramArray);
  else
    names.scan(node, sizeof *node);
}

// The driver has no call that gives the body of a conditional node.
inline void name_node(Names& names, CUgraphNode node) {
  auto name_by = [&](auto get, auto parameters) {
    if (get(node, &parameters) == CUDA_SUCCESS) name_parameters(names, &parameters);
  };
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  cu().GraphNodeGetType(node, &type);
  if (type == CU_GRAPH_NODE_TYPE_KERNEL) name_by(cu().GraphKernelNodeGetParams, CUDA_KERNEL_NODE_PARAMS_v2{});
  if (type == CU_GRAPH_NODE_TYPE_MEMCPY) name_by(cu().GraphMemcpyNodeGetParams, CUDA_MEMCPY3D{});
  if (type == CU_GRAPH_NODE_TYPE_MEMSET) name_by(cu().GraphMemsetNodeGetParams, CUDA_MEMSET_NODE_PARAMS{});
  if (type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP)
    name_by(cu().GraphBatchMemOpNodeGetParams, CUDA_BATCH_MEM_OP_NODE_PARAMS{});
  if (CUgraph child = nullptr;
      type == CU_GRAPH_NODE_TYPE_GRAPH && !cu().GraphChildGraphNodeGetGraph(node, &child))
    name_parameters(names, child);
}

}  // namespace vrampool::core::watch
