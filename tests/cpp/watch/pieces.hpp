// The cases in which a graph does not fit, and is launched in pieces.
#pragma once

#include <thread>

#include "intercept/work/twin.hpp"
#include "starting.hpp"

// Each launch hands every first word on to the next block, so a node that ran twice or not at all shows. Its
// kernels spin, so that they seem to read their blocks many times.
struct ShiftingGraph {
  static constexpr size_t kSize = 8 * kMiB, kBlocks = 16;

  ShiftingGraph() {
    SUCCEEDS(vrampool_set_limit(VRAMPOOL_DEVICE, 0, 10 * kSize));
    pool.set_overflow_limit(16 * kSize);
    for (CUdeviceptr& block : blocks)
      SUCCEEDS(cuMemsetD8Async(block = pool_block(kSize, stream), 0, 8, stream));
    SUCCEEDS(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (size_t index = kBlocks - 1; index > 0; --index) {
      SUCCEEDS(cuMemcpyAsync(blocks[index], blocks[index - 1], 4, stream));
      kernel.write(blocks[index] + 4, 1, stream, kAWhile / 200);
    }
    SUCCEEDS(cuStreamEndCapture(stream, &graph));
    SUCCEEDS(cuGraphInstantiate(&replay, graph, 0));
  }
  ~ShiftingGraph() { SUCCEEDS(cuGraphExecDestroy(replay)); }

  // Returns the bytes that it brought to the card.
  uint64_t launch() {
    SUCCEEDS(cuStreamSynchronize(stream));
    uint64_t before = pool.statistics().paged_in;
    SUCCEEDS(cuGraphLaunch(replay, stream));
    return pool.statistics().paged_in - before;
  }

  Kernel kernel;
  CUstream stream = new_stream();
  vrampool::core::Pool& pool = vrampool::core::process.pool(vrampool::core::Kind::device, 0);
  std::array<CUdeviceptr, kBlocks> blocks;
  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
};

inline void a_slow_graph_that_does_not_fit_runs_in_pieces_and_can_sleep() {
  start();
  ShiftingGraph graph;
  SUCCEEDS(cuGraphDestroy(graph.graph));
  const auto& blocks = graph.blocks;
  uint64_t paged_in = 0;
  for (uint32_t launch = 1; launch <= blocks.size(); ++launch) {
    graph.kernel.write(blocks[0], launch, graph.stream);
    paged_in = graph.launch();
    if (launch == blocks.size() / 2) SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  }
  CHECK(paged_in >= 4 * graph.kSize);
  for (size_t index = 1; index < blocks.size(); ++index)
    CHECK(word_at(blocks[index], graph.stream) == blocks.size() + 1 - index);
}

inline void a_node_that_is_disabled_later_runs_in_no_piece_nor_after_a_sleep() {
  start();
  ShiftingGraph graph;
  graph.launch(), graph.launch();
  CHECK(graph.launch() > 0);
  std::array<CUgraphNode, 2 * ShiftingGraph::kBlocks> nodes;
  size_t count = nodes.size();
  SUCCEEDS(cuGraphGetNodes(graph.graph, nodes.data(), &count));
  SUCCEEDS(cuGraphNodeSetEnabled(graph.replay, nodes[1], 0));
  for (CUdeviceptr block : graph.blocks) graph.kernel.write(block + 4, 0, graph.stream);
  graph.launch();
  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  graph.launch();
  CHECK(word_at(graph.blocks.back() + 4, graph.stream) == 0 &&
        word_at(graph.blocks[1] + 4, graph.stream) == 1);
}

inline void threads_launch_one_graph_in_pieces_beside_a_sleeper() {
  constexpr size_t kEach = 5;
  start();
  ShiftingGraph graph;
  graph.launch(), graph.launch();
  CHECK(graph.launch() > 0);
  graph.kernel.write(graph.blocks[0], 7, graph.stream);
  CUcontext context = nullptr;
  SUCCEEDS(cuCtxGetCurrent(&context));
  auto launch_some = [&] {
    SUCCEEDS(cuCtxSetCurrent(context));
    for (size_t launch = 0; launch < kEach; ++launch) SUCCEEDS(cuGraphLaunch(graph.replay, graph.stream));
  };
  std::thread one(launch_some), other(launch_some);
  SUCCEEDS(vrampool_sleep(nullptr, nullptr, 30));
  one.join(), other.join();
  CHECK(word_at(graph.blocks[2 * kEach], graph.stream) == 7 &&
        word_at(graph.blocks[2 * kEach + 1], graph.stream) == 0);
}

inline void a_stage_ends_only_where_all_earlier_nodes_precede_all_later() {
  auto ends = [](ptrdiff_t nodes, std::vector<watch::Edge> edges) {
    std::string text;
    for (bool is_end : watch::ends_of_stages(nodes, edges)) text += is_end ? '|' : '.';
    return text;
  };
  CHECK(ends(3, {{0, 1}, {1, 2}}) == "|||");
  CHECK(ends(5, {{0, 1}, {0, 2}, {1, 3}, {2, 3}, {3, 4}}) == "|.|||");  // a fork and a join
  CHECK(ends(4, {{0, 1}, {2, 3}}) == "....");                           // two chains side by side
  CHECK(ends(4, {{0, 1}, {1, 2}, {0, 3}}) == "|...");                   // a branch that never joins
  CHECK(ends(3, {{0, 2}, {1, 2}}) == ".||");                            // two roots
  CHECK(ends(3, {{0, 2}, {2, 1}}).empty());
}
