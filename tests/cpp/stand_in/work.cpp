// Copies, fills and kernels. Every kernel is late_write(address, value, nanoseconds, gate), and all that is
// read of its module is the size of the arrays named `ballast` and `scratch`.
#include <cstring>

#include "machine.hpp"

namespace stand_in {
namespace {

constexpr size_t kResidentThreads = 1 << 16;

void* bytes_at(Address address) { return reinterpret_cast<void*>(address); }

bool is_pageable(Address address) {
  return !covering(machine->allocations, address) && !machine->memory.info(address).kind;
}

void describe(Stream& stream, Node node) {
  if (Graph* graph = graph_being_captured(stream))
    graph->described.emplace_back(node).place = graph->nodes.size() - 1;
}

Node& node_of(CUgraphNode handle, std::optional<CUgraphNodeType> type = {}) {
  Node& node = output(reinterpret_cast<Node*>(handle));
  require(node.type == type.value_or(node.type));
  return node;
}

// Like the real driver, it is done with pageable memory when it returns.
void copy(Address to, Address from, size_t size, Stream& stream) {
  require(to && from);
  std::shared_ptr<std::string> staged;
  if (is_pageable(from)) staged = std::make_shared<std::string>(static_cast<char*>(bytes_at(from)), size);
  submit(stream, [=] {
    machine->nanoseconds += static_cast<double>(size) / 50;
    return Work{[=] { std::memmove(bytes_at(to), staged ? staged->data() : bytes_at(from), size); },
                {{to, size, true, {}}, {from, size, false, {}}}};
  });
  describe(stream, {CU_GRAPH_NODE_TYPE_MEMCPY, {to, from}});
  if (is_pageable(to)) finish(stream);
}

size_t array_size(const char* ptx, const char* opening) {
  const char* found = std::strstr(ptx, opening);
  return found ? std::strtoull(found + std::strlen(opening), nullptr, 10) : 0;
}

void make_room_for_threads(Context& context, size_t local_bytes) {
  if (local_bytes <= context.local_bytes) return;
  size_t more = core::round_up((local_bytes - context.local_bytes) * kResidentThreads, kGranule);
  context.costs.push_back(machine->memory.create_page(context.device, more));
  context.local_bytes = local_bytes;
}

// The stream waits for a held one that stands for the kernel's own time.
void delay(Stream& stream, const volatile uint32_t* gate) {
  core::Stream clock = ++machine->serial;
  machine->queues.hold(clock, place_of(stream), true);
  machine->queues.queue(clock, place_of(stream), {});
  machine->delays.push_back({machine->queues.record_event(clock, place_of(stream)), gate});
  machine->queues.wait_on_stream(stream.id, place_of(stream), machine->delays.back().end);
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  return call([&] { copy(to, from, size, stream_of(handle)); });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size,
                           CUstream handle) {
  return cuMemcpyAsync(to, from, size, handle);
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t size, CUstream handle) {
  return call([&] {
    Stream& stream = stream_of(handle);
    require(!is_pageable(start) && !is_pageable(start + size - 1));
    submit(stream, [=] {
      return Work{[=] { std::memset(bytes_at(start), value, size); }, {{start, size, true, {}}}};
    });
    describe(stream, {CU_GRAPH_NODE_TYPE_MEMSET, {start}});
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call([&] {
    Context& context = current_context();
    require(module && image);
    auto* ptx = static_cast<const char*>(image);
    size_t cost = core::round_up(array_size(ptx, "ballast[") + 1, kGranule);
    *module = machine->modules.add(
        {&context, array_size(ptx, "scratch["), machine->memory.create_page(context.device, cost)});
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return call([&] {
    machine->memory.release_page(machine->modules[module].cost);
    machine->modules.remove(module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return call([&] {
    machine->modules[module];
    output(function) = reinterpret_cast<CUfunction>(module);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream handle, void** parameters, void** extra) {
  return call([&] {
    Stream& stream = stream_of(handle);
    const Module& module = machine->modules[reinterpret_cast<CUmodule>(function)];
    require(module.context == stream.context, CUDA_ERROR_INVALID_HANDLE);
    require(blocks_x && blocks_y && blocks_z && threads_x && threads_y && threads_z);
    require(shared_bytes <= 48 * 1024 && parameters && !extra);
    make_room_for_threads(*stream.context, module.local_bytes);
    auto parameter = [&](int index) { return *static_cast<uint64_t*>(parameters[index]); };
    Address address = parameter(0);
    auto value = static_cast<uint32_t>(parameter(1));
    if (parameter(2) > 0 && !stream.capture) delay(stream, static_cast<uint32_t*>(bytes_at(parameter(3))));
    submit(stream, [=, nanoseconds = parameter(2)] {
      machine->nanoseconds += static_cast<double>(nanoseconds);
      return Work{[=] { std::memcpy(bytes_at(address), &value, sizeof value); },
                  {{address, sizeof value, true, {}}}};
    });
    describe(stream, {CU_GRAPH_NODE_TYPE_KERNEL, {address, value, parameter(2)}, function});
  });
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) {
  return call([&] {
    machine->modules[reinterpret_cast<CUmodule>(function)];
    require(index < 3);
    output(offset) = index * (output(size) = sizeof(uint64_t));
  });
}

CUresult cuKernelGetParamInfo(CUkernel, size_t, size_t*, size_t*) { return CUDA_ERROR_INVALID_HANDLE; }

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return call([&] {
    output(count) = machine->graphs[graph].described.size();
    for (Node& node : machine->graphs[graph].described)
      if (nodes) *nodes++ = reinterpret_cast<CUgraphNode>(&node);
  });
}

// Every graph is a chain.
CUresult cuGraphGetEdges_v2(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData*,
                            size_t* count) {
  return call([&] {
    output(count) = 0;
    Node* before = nullptr;
    for (Node& node : machine->graphs[graph].described) {
      if (before && from)
        *from++ = reinterpret_cast<CUgraphNode>(before), *to++ = reinterpret_cast<CUgraphNode>(&node);
      *count += std::exchange(before, &node) != nullptr;
    }
  });
}

CUresult cuGraphExecGetFlags(CUgraphExec, cuuint64_t* flags) {
  return call([&] { output(flags) = 0; });
}

CUresult cuGraphClone(CUgraph* copy, CUgraph graph) {
  return call([&] {
    output(copy) = machine->graphs.add(machine->graphs[graph]);
    for (Node& node : machine->graphs[*copy].described) node.graph = *copy;
  });
}

CUresult cuGraphNodeFindInClone(CUgraphNode* found, CUgraphNode original, CUgraph copy) {
  return call([&] {
    std::list<Node>& nodes = machine->graphs[copy].described;
    output(found) =
        reinterpret_cast<CUgraphNode>(&*std::ranges::find(nodes, node_of(original).place, &Node::place));
  });
}

CUresult cuGraphDestroyNode(CUgraphNode handle) {
  return call([&] {
    Node node = node_of(handle);
    Graph& graph = machine->graphs[node.graph];
    graph.disabled.insert(node.place);
    graph.described.remove_if([&](const Node& one) { return one.place == node.place; });
  });
}

CUresult cuGraphKernelNodeSetParams_v2(CUgraphNode, const CUDA_KERNEL_NODE_PARAMS*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuGraphMemcpyNodeSetParams(CUgraphNode, const CUDA_MEMCPY3D*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuGraphMemsetNodeSetParams(CUgraphNode, const CUDA_MEMSET_NODE_PARAMS*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGraphNodeSetEnabled(CUgraphExec executable, CUgraphNode handle, unsigned is_enabled) {
  return call([&] {
    std::set<size_t>& disabled = machine->executables[executable].disabled;
    is_enabled ? void(disabled.erase(node_of(handle).place)) : void(disabled.insert(node_of(handle).place));
  });
}

CUresult cuGraphKernelNodeGetAttribute(CUgraphNode, CUkernelNodeAttrID, CUkernelNodeAttrValue* value) {
  return call([&] { output(value) = {}; });
}

CUresult cuGraphNodeGetType(CUgraphNode handle, CUgraphNodeType* type) {
  return call([&] { output(type) = node_of(handle).type; });
}

CUresult cuGraphKernelNodeGetParams_v2(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS* parameters) {
  return call([&] {
    Node& node = node_of(handle, CU_GRAPH_NODE_TYPE_KERNEL);
    std::ranges::transform(node.values, node.pointers.begin(), [](uint64_t& value) { return &value; });
    (output(parameters) = {}).func = node.function;
    parameters->kernelParams = node.pointers.data();
  });
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode handle, CUDA_MEMCPY3D* parameters) {
  return call([&] {
    Node& node = node_of(handle, CU_GRAPH_NODE_TYPE_MEMCPY);
    (output(parameters) = {}).dstDevice = node.values[0];
    parameters->srcDevice = node.values[1];
  });
}

CUresult cuGraphMemsetNodeGetParams(CUgraphNode handle, CUDA_MEMSET_NODE_PARAMS* parameters) {
  return call([&] { (output(parameters) = {}).dst = node_of(handle, CU_GRAPH_NODE_TYPE_MEMSET).values[0]; });
}

// It makes no such nodes.
CUresult cuGraphBatchMemOpNodeGetParams(CUgraphNode, CUDA_BATCH_MEM_OP_NODE_PARAMS*) {
  return CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode, CUgraph*) { return CUDA_ERROR_INVALID_VALUE; }
