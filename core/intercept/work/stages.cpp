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

// For each node, whether a stage may end with it. It may on either side of a bottleneck: a node that all
// before it lead to, and that leads to all after it. Empty if an edge leads back.
std::vector<bool> find_ends(CUgraph graph, const std::vector<CUgraphNode>& nodes) {
  size_t count = 0;
  cu().check(cu().GraphGetEdges(graph, nullptr, nullptr, nullptr, &count), "cuGraphGetEdges");
  std::vector<CUgraphNode> from(count), to(count);
  std::vector<CUgraphEdgeData> kinds(count);
  if (count > 0)
    cu().check(cu().GraphGetEdges(graph, from.data(), to.data(), kinds.data(), &count), "cuGraphGetEdges");
  std::unordered_map<CUgraphNode, ptrdiff_t> places;
  for (CUgraphNode node : nodes) places.emplace(node, places.size());
  auto size = std::ssize(nodes);
  std::vector<ptrdiff_t> first_after(nodes.size(), size), last_before(nodes.size(), -1);
  for (size_t edge = 0; edge < count; ++edge) {
    ptrdiff_t earlier = places.at(from[edge]), later = places.at(to[edge]);
    if (later < earlier) return {};
    first_after[earlier] = std::min(first_after[earlier], later);
    last_before[later] = std::max(last_before[later], earlier);
  }
  std::vector<bool> are_bottlenecks(nodes.size());
  for (ptrdiff_t place = 0, reach = 0; place < size; reach = std::max(reach, first_after[place++]))
    are_bottlenecks[place] = reach <= place;
  for (ptrdiff_t place = size - 1, reach = size; place >= 0; reach = std::min(reach, last_before[place--]))
    if (reach < place) are_bottlenecks[place] = false;
  std::vector<bool> ends = are_bottlenecks;
  for (ptrdiff_t place = 1; place < size; ++place)
    ends[place - 1] = ends[place - 1] || are_bottlenecks[place];
  // A kernel that starts on a signal from the one before it could wait for ever on one that is disabled.
  for (size_t edge = 0; edge < count; ++edge)
    if (kinds[edge].type != CU_GRAPH_DEPENDENCY_TYPE_DEFAULT || kinds[edge].from_port != 0)
      std::fill(ends.begin() + places.at(from[edge]), ends.begin() + places.at(to[edge]), false);
  return ends;
}

}  // namespace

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
  std::vector<bool> ends = find_ends(source, nodes);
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

Stages::Choice::Choice(Stages& stages) : stages_(stages), are_enabled_(stages.nodes_.size(), true) {
  for (const std::vector<CUgraphNode>& nodes : stages.nodes_) {
    switches_.emplace_back();
    for (CUgraphNode node : nodes) {
      unsigned is_enabled = 0;
      if (has_switch(type_of(node)) && cu().GraphNodeGetEnabled(stages.executable_, node, &is_enabled))
        stages.was_refused_ = true;
      if (is_enabled) switches_.back().push_back(node);
    }
  }
}

bool Stages::Choice::enable(size_t first, size_t end) {
  for (size_t stage = 0; stage < switches_.size(); ++stage) {
    bool is_wanted = stage >= first && stage < end;
    if (are_enabled_[stage] == is_wanted) continue;
    are_enabled_[stage] = is_wanted;
    for (CUgraphNode node : switches_[stage])
      stages_.was_refused_ |= cu().GraphNodeSetEnabled(stages_.executable_, node, is_wanted) != CUDA_SUCCESS;
  }
  return !stages_.was_refused_;
}

}  // namespace vrampool::core::watch
