#include "intercept/work/stages.hpp"

namespace vrampool::core::watch {

struct Stages::Source {
  CUgraph graph;
  bool is_destroyed = false;
  ~Source();
};

namespace {

std::atomic<uint64_t> edits = 0;
// A kernel can queue such a graph for the end of its own, which would then come too early.
std::atomic<bool> has_device_graphs = false;

std::recursive_mutex sources_mutex;
auto& sources = *new std::unordered_map<CUgraph, std::weak_ptr<void>>;

CUgraphNodeType type_of(CUgraphNode node) {
  CUgraphNodeType type{};
  cu().check(cu().GraphNodeGetType(node, &type), "cuGraphNodeGetType");
  return type;
}

bool has_switch(CUgraphNodeType type) {
  return type == CU_GRAPH_NODE_TYPE_KERNEL || type == CU_GRAPH_NODE_TYPE_MEMCPY ||
         type == CU_GRAPH_NODE_TYPE_MEMSET;
}

// False if it would act in every launch, or a switch would undo what kernels have changed in it.
bool add_with_children(std::vector<CUgraphNode>& nodes, CUgraphNode node) {
  nodes.push_back(node);
  CUgraphNodeType type = type_of(node);
  if (CUkernelNodeAttrValue value{}; type == CU_GRAPH_NODE_TYPE_KERNEL)
    return !cu().GraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE,
                                             &value) &&
           !value.deviceUpdatableKernelNode.deviceUpdatable;
  if (CUgraph child = nullptr; type == CU_GRAPH_NODE_TYPE_GRAPH)
    return !cu().GraphChildGraphNodeGetGraph(node, &child) &&
           std::ranges::all_of(nodes_of(child),
                               [&](CUgraphNode one) { return add_with_children(nodes, one); });
  return has_switch(type) || type == CU_GRAPH_NODE_TYPE_EMPTY;
}

std::vector<Edge> edges_of(CUgraph graph, const std::vector<CUgraphNode>& nodes) {
  size_t count = 0;
  cu().check(cu().GraphGetEdges(graph, nullptr, nullptr, nullptr, &count), "cuGraphGetEdges");
  std::vector<CUgraphNode> from(count), to(count);
  std::vector<CUgraphEdgeData> kinds(count);
  if (count > 0)
    cu().check(cu().GraphGetEdges(graph, from.data(), to.data(), kinds.data(), &count), "cuGraphGetEdges");
  std::unordered_map<CUgraphNode, ptrdiff_t> places;
  for (CUgraphNode node : nodes) places.emplace(node, places.size());
  std::vector<Edge> edges;
  for (size_t edge = 0; edge < count; ++edge)
    edges.push_back({places.at(from[edge]), places.at(to[edge]),
                     kinds[edge].type == CU_GRAPH_DEPENDENCY_TYPE_DEFAULT && kinds[edge].from_port == 0});
  return edges;
}

}  // namespace

// One may end on either side of a bottleneck: a node that all before it lead to, and that leads to all after
// it.
std::vector<bool> ends_of_stages(ptrdiff_t nodes, std::span<const Edge> edges) {
  std::vector<ptrdiff_t> first_after(nodes, nodes), last_before(nodes, -1);
  for (const Edge& edge : edges) {
    if (edge.to < edge.from) return {};
    first_after[edge.from] = std::min(first_after[edge.from], edge.to);
    last_before[edge.to] = std::max(last_before[edge.to], edge.from);
  }
  std::vector<bool> follows_all(nodes), ends(nodes);
  for (ptrdiff_t place = 0, reach = 0; place < nodes; reach = std::max(reach, first_after[place++]))
    follows_all[place] = reach <= place;
  for (ptrdiff_t place = nodes - 1, reach = nodes; place >= 0; reach = std::min(reach, last_before[place--]))
    if (follows_all[place] && reach >= place) ends[place] = ends[std::max<ptrdiff_t>(place - 1, 0)] = true;
  // A kernel that starts on a signal from the one before it is not parted from that one.
  for (const Edge& edge : edges)
    if (!edge.is_plain) std::fill(ends.begin() + edge.from, ends.begin() + edge.to, false);
  return ends;
}

std::vector<CUgraphNode> nodes_of(CUgraph graph) {
  size_t count = 0;
  cu().check(cu().GraphGetNodes(graph, nullptr, &count), "cuGraphGetNodes");
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) cu().check(cu().GraphGetNodes(graph, nodes.data(), &count), "cuGraphGetNodes");
  return nodes;
}

Stages::Source::~Source() {
  if (std::lock_guard lock(sources_mutex); !is_source(graph)) sources.erase(graph);
  if (is_destroyed) cu().GraphDestroy(graph);
}

std::shared_ptr<Stages> Stages::of(CUgraphExec executable, CUgraph source) {
  cuuint64_t flags = 0;
  if (cu().GraphExecGetFlags(executable, &flags) || flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH)
    has_device_graphs = true;
  auto stages = std::make_shared<Stages>();
  stages->executable_ = executable;
  stages->edits_before_ = edits;
  std::vector<CUgraphNode> nodes = nodes_of(source);
  std::vector<bool> ends = ends_of_stages(std::ssize(nodes), edges_of(source, nodes));
  for (size_t place = 0; place < ends.size(); ++place) {
    if (place == 0 || ends[place - 1]) stages->nodes_.emplace_back();
    if (!add_with_children(stages->nodes_.back(), nodes[place])) return nullptr;
  }
  if (stages->nodes_.size() < 2) return nullptr;
  std::lock_guard lock(sources_mutex);
  if (!(stages->source_ = std::static_pointer_cast<Source>(sources[source].lock())))
    sources[source] = stages->source_ = std::make_shared<Source>(source);
  return stages;
}

bool Stages::is_source(CUgraph graph) {
  std::lock_guard lock(sources_mutex);
  auto found = sources.find(graph);
  return found != sources.end() && !found->second.expired();
}

bool Stages::puts_off_destroying(CUgraph graph) {
  std::lock_guard lock(sources_mutex);
  auto found = sources.find(graph);
  auto source = found == sources.end() ? nullptr : std::static_pointer_cast<Source>(found->second.lock());
  return source && !std::exchange(source->is_destroyed, true);
}

void Stages::note_edit() { ++edits; }

bool Stages::is_usable() const { return !was_refused_ && edits_before_ == edits && !has_device_graphs; }

bool Stages::Launcher::begin() {
  for (size_t stage = 0; stage < stages_.nodes_.size(); ++stage)
    for (CUgraphNode node : stages_.nodes_[stage]) {
      unsigned is_on = 0;
      if (has_switch(type_of(node)) && cu().GraphNodeGetEnabled(stages_.executable_, node, &is_on))
        stages_.was_refused_ = true;
      if (is_on) switches_.push_back({node, stage});
    }
  return stages_.is_usable() && enable(0, 0);
}

bool Stages::Launcher::launch(size_t first, size_t end) {
  return enable(first, end) && call_.pass_on() == CUDA_SUCCESS && (result = CUDA_SUCCESS, true);
}

// Not the driver's own code, which could mean that nothing has run.
void Stages::Launcher::finish(bool is_complete) {
  if (!enable(0, SIZE_MAX) || (result && !is_complete)) result = CUDA_ERROR_LAUNCH_FAILED;
}

bool Stages::Launcher::enable(size_t first, size_t end) {
  bool is_done = true;
  for (auto& [node, stage, is_on] : switches_) {
    if (is_on == (stage >= first && stage < end)) continue;
    if (cu().GraphNodeSetEnabled(stages_.executable_, node, !is_on) == CUDA_SUCCESS)
      is_on = !is_on;
    else
      is_done = false, stages_.was_refused_ = true;
  }
  return is_done;
}

}  // namespace vrampool::core::watch
