// What each executable graph names. Its nodes are read when it is made, since they may be gone by its launch.
#include <set>

#include "intercept/room.hpp"
#include "intercept/work/nodes.hpp"
#include "intercept/work/twin.hpp"
#include "intercept/work/work.hpp"

namespace vrampool::core::watch {
namespace {

using Words = std::vector<Address>;
struct Graph {
  std::unordered_map<CUgraphNode, Words> by_node;
  std::optional<Words> all{};  // in order, and none twice
  std::shared_ptr<Twin> twin{};
  // The driver orders the launches of one executable, on any streams. It knows nothing of its pieces.
  std::shared_ptr<OwnedEvent> end_of_pieces{};
};

std::mutex graphs_mutex;
auto& graphs = *new std::unordered_map<CUgraphExec, Graph>;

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

// The driver checks the addresses of copies and fills. So `then` runs inside the gate too, if the call
// succeeds.
template <class Name, class Then = void (*)()>
CUresult prepare(Call& call, Name name, Then then = [] {}) {
  return as_work(call, name, [&] {
    CUresult result = pass_on_with_room(call, Kind::device, kAnyDevice, 0);
    if (result == CUDA_SUCCESS) then();
    return result;
  });
}

CUresult read_into(Call& call, const CUgraphExec* made, CUgraph source, bool is_new) {
  bool is_read = are_worth_reading();
  Graph graph = is_read ? read(source) : Graph{};
  auto name = [&](Names& names) {
    for (const auto& [node, words] : graph.by_node) names.add_all(words);
  };
  return prepare(call, name, [&] {
    if (is_new) Twin::note(*made);
    if (!is_read) return;
    if (is_new && may_overflow()) graph.twin = Twin::of(*made, source);
    std::lock_guard lock(graphs_mutex);
    if (!is_new) graph.end_of_pieces = graphs[*made].end_of_pieces;
    std::swap(graphs[*made], graph);
  });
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
  auto name = [&](Names& names) { names.add_all(own.words); };
  return prepare(call, name, [&] {
    if (twin && !twin->set(node, parameters)) twin = nullptr;
    std::lock_guard lock(graphs_mutex);
    Graph& known = graphs[graph];
    known.by_node[node] = std::move(own.words);
    known.all.reset();
    known.twin = std::move(twin);
  });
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

void note_end_of_pieces(CUgraphExec graph, Stream stream) noexcept try {
  Driver& driver = process.driver();
  DeviceScope scope(driver, current_device());
  auto end = std::make_shared<OwnedEvent>(driver, driver.record_event(stream));
  std::lock_guard lock(graphs_mutex);
  graphs.at(graph).end_of_pieces.swap(end);
} catch (const std::exception&) {
  // The device has failed, and so will the next launch.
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
  if (found == graphs.end()) return std::nullopt;
  std::shared_ptr<Twin> twin = found->second.twin;
  std::shared_ptr<OwnedEvent> earlier = found->second.end_of_pieces;
  lock.unlock();
  if (earlier) {
    Driver& driver = process.driver();
    DeviceScope scope(driver, current_device());
    if (!meets_capture(stream, driver)) driver.wait_on_stream(stream, *earlier);
  }
  if (!twin || !twin->may_be_used()) return std::nullopt;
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
  auto make = [&](std::span<const size_t> ends) { twin->make_pieces(ends, stream); };
  auto launch = [&](size_t first, size_t end) {
    if (!twin->launch_piece(first, end, stream)) return false;
    if (end == stages.size()) note_end_of_pieces(handle, stream);
    return true;
  };
  size_t launched = process.pager.launch_in_pieces(whole, stages, {make, launch});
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
