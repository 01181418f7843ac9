#include "intercept/work/twin.hpp"

#include "intercept/work/nodes.hpp"

namespace vrampool::core::watch {
namespace {

std::atomic<bool> has_device_graphs = false;

// Not if it holds memory, talks to the host or other streams, or kernels may change it.
bool may_be_copied(CUgraphNode node) {
  CUgraphNodeType type{};
  cu().GraphNodeGetType.or_throw(node, &type);
  if (CUkernelNodeAttrValue value{}; type == CU_GRAPH_NODE_TYPE_KERNEL)
    return !cu().GraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE,
                                             &value) &&
           !value.deviceUpdatableKernelNode.deviceUpdatable;
  if (CUgraph child = nullptr; type == CU_GRAPH_NODE_TYPE_GRAPH)
    return !cu().GraphChildGraphNodeGetGraph(node, &child) &&
           std::ranges::all_of(nodes_of(child), may_be_copied);
  return type == CU_GRAPH_NODE_TYPE_MEMCPY || type == CU_GRAPH_NODE_TYPE_MEMSET ||
         type == CU_GRAPH_NODE_TYPE_EMPTY;
}

// None once it is destroyed.
std::optional<uint64_t> id_of(CUcontext context) {
  unsigned long long id = 0;
  return context && !cu().CtxGetId(context, &id) ? std::optional(id) : std::nullopt;
}

CUgraphNode found_in(CUgraph copy, CUgraphNode original) {
  CUgraphNode node = nullptr;
  cu().GraphNodeFindInClone.or_throw(&node, original, copy);
  return node;
}

std::vector<Edge> edges_of(CUgraph graph, const std::vector<CUgraphNode>& nodes) {
  size_t count = 0;
  cu().GraphGetEdges.or_throw(graph, nullptr, nullptr, nullptr, &count);
  std::vector<CUgraphNode> from(count), to(count);
  std::vector<CUgraphEdgeData> kinds(count);
  if (count > 0) cu().GraphGetEdges.or_throw(graph, from.data(), to.data(), kinds.data(), &count);
  std::unordered_map<CUgraphNode, ptrdiff_t> places;
  for (CUgraphNode node : nodes) places.emplace(node, places.size());
  std::vector<Edge> edges;
  for (size_t edge = 0; edge < count; ++edge) edges.push_back({places.at(from[edge]), places.at(to[edge])});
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
  return ends;
}

auto Twin::copy_of(CUgraph graph) -> OwnedGraph {
  CUgraph copy = nullptr;
  cu().GraphClone.or_throw(&copy, graph);
  return {copy, cu().GraphDestroy};
}

void Twin::note(CUgraphExec executable) {
  cuuint64_t flags = 0;
  if (cu().GraphExecGetFlags(executable, &flags) || flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH)
    has_device_graphs = true;
}

std::shared_ptr<Twin> Twin::of(CUgraphExec executable, CUgraph source) try {
  auto twin = std::make_shared<Twin>();
  cu().GraphExecGetFlags.or_throw(executable, &twin->flags_);
  std::vector<CUgraphNode> nodes = nodes_of(source);
  std::vector<bool> ends = ends_of_stages(std::ssize(nodes), edges_of(source, nodes));
  if (std::ranges::count(ends, true) < 2 || !std::ranges::all_of(nodes, may_be_copied)) return nullptr;
  twin->context_id_ = id_of(twin->context_);
  twin->copy_ = copy_of(source);
  for (size_t place = 0; place < nodes.size(); ++place) {
    if (place == 0 || ends[place - 1]) twin->stages_.emplace_back();
    twin->stages_.back().push_back(nodes[place]);
    twin->nodes_[nodes[place]] = {found_in(twin->copy_.get(), nodes[place]), twin->stages_.size() - 1};
  }
  return twin;
} catch (const Error&) {
  return nullptr;
}

bool Twin::may_be_used() const {
  return !has_device_graphs && context_id_ && id_of(current_context()) == context_id_;
}

template <class Set>
bool Twin::follow(CUgraphNode node, Set set) {
  std::lock_guard lock(mutex_);
  auto found = nodes_.find(node);
  if (found == nodes_.end()) return false;
  size_t stage = found->second.stage;
  if (auto piece = pieces_.upper_bound(stage); piece != pieces_.end() && piece->second.first <= stage)
    pieces_.erase(piece);
  return set(found->second.in_copy) == CUDA_SUCCESS;
}

bool Twin::set(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS_v2* parameters) {
  return follow(node, [&](CUgraphNode own) { return cu().GraphKernelNodeSetParams(own, parameters); });
}
bool Twin::set(CUgraphNode node, const CUDA_MEMCPY3D* parameters) {
  return follow(node, [&](CUgraphNode own) { return cu().GraphMemcpyNodeSetParams(own, parameters); });
}
bool Twin::set(CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS* parameters) {
  return follow(node, [&](CUgraphNode own) { return cu().GraphMemsetNodeSetParams(own, parameters); });
}

void Twin::make_pieces(std::span<const size_t> ends, Stream stream) {
  std::lock_guard lock(mutex_);
  std::map<size_t, Piece> earlier = std::exchange(pieces_, {});
  size_t first = 0;
  for (size_t end : ends) {
    Piece piece = earlier[end];
    if (!piece.executable || piece.first != first) {
      OwnedGraph graph = copy_of(copy_.get());
      for (const auto& [known_as, node] : nodes_)
        if (node.stage < first || node.stage >= end)
          cu().GraphDestroyNode.or_throw(found_in(graph.get(), node.in_copy));
      CUgraphExec executable = nullptr;
      cu().GraphInstantiateWithFlags.or_throw(&executable, graph.get(),
                                              flags_ & CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
      auto destroy = [context = context_, id = context_id_](CUgraphExec made) {
        if (id_of(context) == id) cu().GraphExecDestroy(made);
      };
      piece = {first, {executable, destroy}};
      cu().GraphUpload.or_throw(executable, reinterpret_cast<CUstream>(stream));
    }
    pieces_[first = end] = piece;
  }
}

bool Twin::launch_piece(size_t first, size_t end, Stream stream) noexcept {
  std::lock_guard lock(mutex_);
  auto piece = pieces_.find(end);
  return piece != pieces_.end() && piece->second.first == first &&
         cu().GraphLaunch(piece->second.executable.get(), reinterpret_cast<CUstream>(stream)) == CUDA_SUCCESS;
}

}  // namespace vrampool::core::watch
