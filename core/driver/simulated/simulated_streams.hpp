// The simulated device's streams, events and graphs. Work runs as it is queued, unless its stream is held:
// then it runs when the stream is resumed or the host waits for it, as on a slow GPU.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "driver/simulated/simulated_memory.hpp"

namespace vrampool::core {

class SimulatedStreams {
 public:
  struct Context {
    int device;
    uint32_t number = 0;  // 0 for the primary one
    auto operator<=>(const Context&) const = default;
  };
  struct Access {
    Address start;
    size_t size;
    bool writes;
    std::vector<SimulatedMemory::Extent> extents;
  };
  struct Work {
    std::function<void()> run;
    std::vector<Access> accesses;
    std::vector<Address> arguments{};  // as the watch would see them
    double passes = 1;                 // over each access
  };

  // What a real GPU would have punished with a crash or wrong bytes.
  std::vector<std::string> violations;
  uint64_t host_waits = 0, stream_waits = 0;

  Stream create(Context context, bool is_blocking = false);
  void destroy(Stream stream);
  uint64_t id(Stream stream, Context context);
  Context context_of(Stream stream, Context context) { return find(stream, context)->context; }
  // Finishes its work, and kills its streams.
  void destroy(Context context);
  void hold(Stream stream, Context context, bool held);
  void queue(Stream stream, Context context, Work work);
  bool is_idle(Stream stream, Context context) { return find(stream, context)->steps.empty(); }

  // Drops queued work that touches these addresses, as a violation: it would fault.
  void forbid(Address start, size_t size);

  Event record_event(Stream stream, Context context, double time = 0);
  void record_again(Event event, Stream stream, Context context);
  // Covers the device's contexts but for these.
  Event record_device_event(int device, const std::set<uint32_t>& unseen);
  bool has_finished(Event event) const { return reached(events_.at(event).marks); }
  double seconds_between(Event start, Event end) const;
  void wait_on_host(Event event);
  void synchronize(Stream stream, Context context);
  void wait_on_stream(Stream stream, Context context, Event event);
  void destroy_event(Event event) { events_.erase(event); }
  void finish_all();

  void begin_capture(Stream stream, Context context);
  uint64_t end_capture(Stream stream, Context context);
  bool is_capturing(Stream stream, Context context) { return find(stream, context)->graph != 0; }
  // In this context, or with none in any.
  bool has_blocking_capture(Context context) const;
  uint64_t capture_id(Stream stream, Context context);
  void when_graph_is_gone(Stream capturing, Context context, std::function<void()> callback);
  const std::vector<Work>& graph_work(uint64_t graph) const { return graphs_.at(graph).work; }
  void destroy_graph(uint64_t graph);

 private:
  struct Queue;
  using QueuePtr = std::shared_ptr<Queue>;
  using Marks = std::map<QueuePtr, uint64_t>;  // how many steps of each stream
  struct Step {
    Work work;
    Marks awaited;
  };
  struct Queue {
    uint64_t id;
    Context context;
    bool is_blocking = false;
    bool held = false;
    uint64_t graph = 0;
    uint64_t finished = 0;
    std::deque<Step> steps{};
    uint64_t queued() const { return finished + steps.size(); }
  };
  struct Recording {
    Marks marks;
    uint64_t graph;
    double time = 0;
  };
  struct Graph {
    bool invalidated = false;
    std::vector<Work> work;
    std::vector<std::function<void()>> callbacks;
  };

  QueuePtr& find(Stream stream, Context context);
  void push(const QueuePtr& queue, Step step);
  void check_order(const QueuePtr& queue, const Work& work);
  static void add_predecessors(Marks& marks, const QueuePtr& queue, uint64_t steps);
  static bool reached(const Marks& marks);
  static void finish(const Marks& marks);
  void run_ready_work();

  uint64_t serial_ = 0;
  std::map<Stream, QueuePtr> streams_;
  std::map<std::pair<Context, std::thread::id>, QueuePtr> default_streams_;
  std::vector<Stream> dead_handles_;  // in order of death
  std::set<Stream> dead_;
  std::set<QueuePtr> busy_, capturing_;
  std::map<Event, Recording> events_;
  std::map<uint64_t, Graph> graphs_;
};

}  // namespace vrampool::core
