// A copy of an executable graph, from which pieces of it are made. A stage is a run of nodes that begins only
// when all before it have ended, so stages that are launched in turn do just what the whole would.
//
// Disabling the other nodes of the executable itself will not do: on driver 580, a launch whose last nodes
// are disabled can let its stream go on too early.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

// Between two nodes, by their places in the graph's list.
struct Edge {
  ptrdiff_t from, to;
};
// For each node, whether a stage may end with it. Empty if an edge leads back.
std::vector<bool> ends_of_stages(ptrdiff_t nodes, std::span<const Edge> edges);

// Any thread may call it, while no page can move: the driver looks at the addresses of copies and fills.
class Twin {
 public:
  // Of every new executable.
  static void note(CUgraphExec executable);
  // Null if the graph can't be cut.
  static std::shared_ptr<Twin> of(CUgraphExec executable, CUgraph source);
  // Only in its own context, and only while the process has no graph that kernels can launch. One of those
  // could be queued for the end of a piece, which is too early.
  bool may_be_used() const;

  // Each stage's nodes, as the program knows them.
  const std::vector<std::vector<CUgraphNode>>& stages() const { return stages_; }
  // These follow the same change to the executable. After false, it is a twin no more.
  bool set(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS_v2* parameters);
  bool set(CUgraphNode node, const CUDA_MEMCPY3D* parameters);
  bool set(CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS* parameters);
  bool set(CUgraphNode, const void*) { return false; }

  // Makes a piece that ends with each of these stages, where there is none. Its launch then needs no memory.
  void make_pieces(std::span<const size_t> ends, Stream stream);
  bool launch_piece(size_t first, size_t end, Stream stream) noexcept;

 private:
  using OwnedGraph = std::shared_ptr<CUgraph_st>;
  struct Node {
    CUgraphNode in_copy;
    size_t stage;
  };
  struct Piece {
    size_t first;
    std::shared_ptr<CUgraphExec_st> executable;
  };

  static OwnedGraph copy_of(CUgraph graph);
  template <class Set>
  bool follow(CUgraphNode node, Set set);

  OwnedGraph copy_;
  CUcontext context_ = current_context();
  std::optional<uint64_t> context_id_;
  cuuint64_t flags_ = 0;
  std::vector<std::vector<CUgraphNode>> stages_;
  std::unordered_map<CUgraphNode, Node> nodes_;

  std::mutex mutex_;
  std::map<size_t, Piece> pieces_;  // by their ends
};

}  // namespace vrampool::core::watch
