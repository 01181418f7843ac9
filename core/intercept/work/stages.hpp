// Launches a part of an executable graph, by disabling its other nodes. A stage is a run of nodes that begins
// only when all before it have ended, so stages that are launched in turn do just what the whole would.
#pragma once

#include "intercept/hook.hpp"

namespace vrampool::core::watch {

std::vector<CUgraphNode> nodes_of(CUgraph graph);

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

  // While one lives, a launch runs only the stages that it chose last.
  class Choice {
   public:
    explicit Choice(Stages& stages);
    Choice(const Choice&) = delete;
    ~Choice() { enable(0, switches_.size()); }
    bool enable(size_t first, size_t end);

   private:
    Stages& stages_;
    std::vector<std::vector<CUgraphNode>> switches_;  // less those that the program has disabled
    std::vector<bool> are_enabled_;
  };

 private:
  struct Source;

  CUgraphExec executable_ = nullptr;
  std::shared_ptr<Source> source_;
  std::vector<std::vector<CUgraphNode>> nodes_;
  uint64_t edits_before_ = 0;
  bool was_refused_ = false;
};

}  // namespace vrampool::core::watch
