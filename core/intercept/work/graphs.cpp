// What each executable graph names. Its nodes are read when it is made, since they may be gone by its launch.
#include <set>

#include "intercept/room.hpp"
#include "intercept/work/arguments.hpp"
#include "intercept/work/twin.hpp"
#include "intercept/work/work.hpp"

namespace vrampool::core::watch {
namespace {

using Words = std::vector<Address>;
struct Graph {
  std::unordered_map<CUgraphNode, Words> by_node;
  std::optional<Words> all{};  // in order, and none twice
  std::shared_ptr<Twin> twin{};
};

std::mutex graphs_mutex;
auto& graphs = *new std::unordered_map<CUgraphExec, Graph>;

template <class Parameters>
void name_parameters(Names& names, const Parameters* parameters) {
  names.scan(parameters, sizeof *parameters);
}

void name_parameters(Names& names, const CUDA_KERNEL_NODE_PARAMS_v2* kernel) {
  CUfunction function = kernel->func ? kernel->func : reinterpret_cast<CUfunction>(kernel->kern);
  name_arguments(names, function, kernel->kernelParams, kernel->extra);
}

void name_parameters(Names& names, const CUDA_KERNEL_NODE_PARAMS_v1* kernel) {
  name_arguments(names, kernel->func, kernel->kernelParams, kernel->extra);
}

void name_parameters(Names& names, const CUDA_BATCH_MEM_OP_NODE_PARAMS* batch) {
  names.scan(batch->paramArray, batch->count * sizeof *batch->paramArray);
}

void name_node(Names& names, CUgraphNode node);

void name_parameters(Names& names, const CUgraph_st* child) {
  for (CUgraphNode node : nodes_of(const_cast<CUgraph>(child))) name_node(names, node);
}

void name_parameters(Names& names, const CUgraphNodeParams* node) {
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
void name_node(Names& names, CUgraphNode node) {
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

Graph read(CUgraph source) {
  Graph graph;
  for (CUgraphNode node : nodes_of(source)) {
    Names names;
    name_node(names, node);
    graph.by_node[node] = std::move(names.words);
  }
  return graph;
}

bool may_overflow() {
  return process.any_pool([](Pool& pool) { return pool.may_overflow(); });
}

// XLA sets its graphs anew at every step, and a program whose blocks never move alone should not pay for
// that.
bool are_worth_reading() { return regions::any() || process.expects_spills || may_overflow(); }

// For the length of a change, so that whatever goes wrong leaves none that is out of date.
std::shared_ptr<Twin> take_twin(CUgraphExec graph) {
  std::lock_guard lock(graphs_mutex);
  auto found = graphs.find(graph);
  return found == graphs.end() ? nullptr : std::move(found->second.twin);
}

// The driver checks the addresses of copies and fills.
template <class Name>
CUresult prepare(Call& call, Name name) {
  return as_work(call, name, [&] { return pass_on_with_room(call, Kind::device, kAnyDevice, 0); });
}

CUresult read_into(Call& call, const CUgraphExec* made, CUgraph source, bool is_new) {
  if (!are_worth_reading()) return prepare(call, names_nothing);
  Graph graph = read(source);
  CUresult result = prepare(call, [&](Names& names) {
    for (const auto& [node, words] : graph.by_node) names.add_all(words);
  });
  if (result != CUDA_SUCCESS) return result;
  if (is_new && may_overflow()) graph.twin = Twin::of(*made, source);
  std::lock_guard lock(graphs_mutex);
  std::swap(graphs[*made], graph);
  return result;
}

CUresult instantiate(Call& call, CUgraphExec* made, CUgraph source, Word, Word, Word) {
  return read_into(call, made, source, true);
}

CUresult update(Call& call, CUgraphExec graph, CUgraph source, Word, Word) {
  take_twin(graph);
  return read_into(call, &graph, source, false);
}

template <class Parameters>
CUresult set_node(Call& call, CUgraphExec graph, CUgraphNode node, const Parameters* parameters, Word) {
  std::shared_ptr<Twin> twin = take_twin(graph);
  if (!parameters || !are_worth_reading()) return prepare(call, names_nothing);
  Names own;
  name_parameters(own, parameters);
  CUresult result = prepare(call, [&](Names& names) { names.add_all(own.words); });
  if (result != CUDA_SUCCESS) return result;
  if (twin && !twin->set(node, parameters)) twin = nullptr;
  std::lock_guard lock(graphs_mutex);
  Graph& known = graphs[graph];
  known.by_node[node] = std::move(own.words);
  known.all.reset();
  known.twin = std::move(twin);
  return result;
}

// For a graph that is not executable yet.
template <class Parameters, size_t kPosition>
CUresult describe_node(Call& call, Word a, Word b, Word c, Word d, Word e, Word f) {
  auto* parameters = reinterpret_cast<const Parameters*>(std::array{a, b, c, d, e, f}[kPosition]);
  return prepare(call, [&](Names& names) { names.scan(parameters, sizeof *parameters); });
}

CUresult upload(Call& call, Word, Word) { return prepare(call, names_nothing); }

CUresult destroy(Call& call, CUgraphExec graph) {
  auto forgotten = (void(std::lock_guard(graphs_mutex)), graphs.extract(graph));
  return call.pass_on();
}

// A change that a twin can't follow.
CUresult change(Call& call, CUgraphExec graph, Word, Word, Word, Word) {
  take_twin(graph);
  return prepare(call, names_nothing);
}

}  // namespace

void name_graph(Names& names, CUgraphExec handle) {
  names.kernel = reinterpret_cast<uintptr_t>(handle);
  names.is_graph = true;
  std::lock_guard lock(graphs_mutex);
  auto found = graphs.find(handle);
  if (found == graphs.end()) return;
  Graph& graph = found->second;
  if (!graph.all) {
    std::set<Address> all;
    for (const auto& [node, words] : graph.by_node) all.insert(words.begin(), words.end());
    graph.all.emplace(all.begin(), all.end());
  }
  auto first = std::ranges::lower_bound(*graph.all, names.heeded.start);
  names.words.insert(names.words.end(), first, std::lower_bound(first, graph.all->end(), names.heeded.end()));
}

std::optional<CUresult> launch_in_pieces(CUgraphExec handle, Stream stream) try {
  std::unique_lock lock(graphs_mutex);
  auto found = graphs.find(handle);
  std::shared_ptr<Twin> twin = found == graphs.end() ? nullptr : found->second.twin;
  lock.unlock();
  if (!twin || !twin->may_be_used()) return std::nullopt;
  twin->order_after_pieces(stream);
  Names whole{.stream = stream};
  name_graph(whole, handle);
  if (!process.pager.is_better_in_pieces(whole)) return std::nullopt;

  std::vector<Names> stages;
  lock.lock();
  for (const std::vector<CUgraphNode>& nodes : twin->stages()) {
    stages.emplace_back();
    for (CUgraphNode node : nodes) stages.back().add_all(graphs.at(handle).by_node[node]);
  }
  lock.unlock();
  std::vector<size_t> ends = process.pager.ends_of_pieces(stages);
  twin->make_pieces(ends);
  size_t launched = process.pager.launch_in_pieces(
      whole, stages, ends, [&](size_t first, size_t end) { return twin->launch_piece(first, end, stream); });
  if (launched == 0) return std::nullopt;
  process.work_log.note(stream);
  // Not the driver's own code, which could mean that nothing has run.
  return launched == stages.size() ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
} catch (const std::exception&) {
  return std::nullopt;  // before the first piece
}

Hooks graph_hooks() {
  return {{"cuGraphInstantiate*", to<instantiate, 16>},
          {"cuGraphUpload_*", to<upload>},
          {"cuGraphExecUpdate_*", to<update>},
          {"cuGraphExecDestroy", to<destroy>},

          {"cuGraphExecKernelNodeSetParams", to<set_node<CUDA_KERNEL_NODE_PARAMS_v1>>},
          {"cuGraphExecKernelNodeSetParams_v2", to<set_node<CUDA_KERNEL_NODE_PARAMS_v2>>},
          {"cuGraphExecMemcpyNodeSetParams", to<set_node<CUDA_MEMCPY3D>>},
          {"cuGraphExecMemsetNodeSetParams", to<set_node<CUDA_MEMSET_NODE_PARAMS>>},
          {"cuGraphExecBatchMemOpNodeSetParams", to<set_node<CUDA_BATCH_MEM_OP_NODE_PARAMS>>},
          {"cuGraphExecChildGraphNodeSetParams", to<set_node<CUgraph_st>>},
          {"cuGraphExecNodeSetParams", to<set_node<CUgraphNodeParams>>},
          {"cuGraphNodeSetEnabled_*", to<change>},
          // Any that are newer than those above.
          {"cuGraphExecKernelNodeSetParams_*", to<change>},
          {"cuGraphExecMemcpyNodeSetParams_*", to<change>},
          {"cuGraphExecMemsetNodeSetParams_*", to<change>},
          {"cuGraphExecChildGraphNodeSetParams_*", to<change>},
          {"cuGraphExecNodeSetParams_*", to<change>},
          {"cuGraphAddMemcpyNode", to<describe_node<CUDA_MEMCPY3D, 4>>},
          {"cuGraphAddMemsetNode", to<describe_node<CUDA_MEMSET_NODE_PARAMS, 4>>},
          {"cuGraphAddNode", to<describe_node<CUgraphNodeParams, 4>>},
          {"cuGraphAddNode_v2", to<describe_node<CUgraphNodeParams, 5>>},
          {"cuGraphMemcpyNodeSetParams", to<describe_node<CUDA_MEMCPY3D, 1>>},
          {"cuGraphMemsetNodeSetParams", to<describe_node<CUDA_MEMSET_NODE_PARAMS, 1>>},
          {"cuGraphNodeSetParams", to<describe_node<CUgraphNodeParams, 1>>}};
}

}  // namespace vrampool::core::watch
