// Launches a part of an executable graph, by disabling its other nodes. A stage is a run of nodes that begins
// only when all before it have ended, so stages that are launched in turn do just what the whole would.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

std::vector<CUgraphNode> nodes_of(CUgraph graph);

// Between two nodes, by their places in the graph's list.
struct Edge {
  ptrdiff_t from, to;
  bool is_plain = true;  // and not programmatic
};
// For each node, whether a stage may end with it. Empty if an edge leads back.
std::vector<bool> ends_of_stages(ptrdiff_t nodes, std::span<const Edge> edges);

class Stages {
 public:
  // Null if it can't be done for this graph.
  static std::shared_ptr<Stages> of(CUgraphExec executable, CUgraph source);
  // The driver knows an executable's nodes only by those of its source, which most programs destroy at once.
  // True if that is put off until its stages are gone.
  static bool puts_off_destroying(CUgraph source);
  static bool is_source(CUgraph graph);
  // Some source's nodes may be gone, so the stages found so far are of no more use.
  static void note_edit();

  bool is_usable() const;
  // Each stage's nodes, with those of child graphs.
  const std::vector<std::vector<CUgraphNode>>& nodes() const { return nodes_; }

  // Launches them for one call of the program's.
  class Launcher final : public Pager::Launcher {
   public:
    Launcher(Stages& stages, Call& call) : stages_(stages), call_(call) {}
    bool begin() override;
    bool launch(size_t first, size_t end) override;
    void finish(bool is_complete) override;

    // None if nothing has happened, and the graph is as it was.
    std::optional<CUresult> result;

   private:
    struct Switch {
      CUgraphNode node;
      size_t stage;
      bool is_on = true;
    };
    bool enable(size_t first, size_t end);

    Stages& stages_;
    Call& call_;
    std::vector<Switch> switches_;  // less those that the program has turned off
  };

 private:
  struct Source;

  CUgraphExec executable_ = nullptr;
  std::shared_ptr<Source> source_;
  std::vector<std::vector<CUgraphNode>> nodes_;
  uint64_t edits_before_ = 0;
  std::atomic<bool> was_refused_ = false;
};

}  // namespace vrampool::core::watch
