#include "driver/simulated/simulated_streams.hpp"

#include <algorithm>
#include <utility>

#include "base/sizes.hpp"

namespace vrampool::core {
namespace {

constexpr Stream kFirstHandle = 0x5100'0000'0000;

bool conflict(const SimulatedStreams::Work& one, const SimulatedStreams::Work& other) {
  for (const auto& a : one.accesses)
    for (const auto& b : other.accesses)
      if (a.writes || b.writes)
        for (const auto& extent : a.extents)
          if (std::ranges::any_of(b.extents, [&](const auto& that) { return extent.overlaps(that); }))
            return true;
  return false;
}

}  // namespace

// Like the real driver, it hands out the handle that died last.
Stream SimulatedStreams::create(Context context, bool is_blocking) {
  Stream stream = kFirstHandle + 16 * ++serial_;
  if (!dead_handles_.empty()) {
    stream = dead_handles_.back();
    dead_handles_.pop_back();
    dead_.erase(stream);
  }
  find(stream, context)->is_blocking = is_blocking;
  return stream;
}

void SimulatedStreams::destroy(Stream stream) {
  capturing_.erase(find(stream, {0}));
  streams_.erase(stream);
  dead_handles_.push_back(stream);
  dead_.insert(stream);
}

void SimulatedStreams::destroy(Context context) {
  for (const QueuePtr& queue : busy_)
    if (queue->context == context) finish({{queue, queue->queued()}});
  run_ready_work();
  for (const auto& [stream, queue] : std::map(streams_))
    if (queue->context == context) destroy(stream);
}

// A handle that was never seen is taken as a live stream, so that users' tests can make up their own.
auto SimulatedStreams::find(Stream stream, Context context) -> QueuePtr& {
  if (dead_.contains(stream)) {
    violations.push_back("a call on the dead stream " + format_address(stream));
    throw Error(VRAMPOOL_DRIVER_ERROR, "the simulated device refused " + violations.back());
  }
  auto thread = stream == kPerThreadStream ? std::this_thread::get_id() : std::thread::id();
  QueuePtr& queue = stream > kPerThreadStream ? streams_[stream] : default_streams_[{context, thread}];
  if (!queue) queue = std::make_shared<Queue>(Queue{.id = ++serial_, .context = context});
  return queue;
}

uint64_t SimulatedStreams::id(Stream stream, Context context) {
  const QueuePtr& queue = find(stream, context);
  if (!queue->graph) return queue->id;
  graphs_.at(queue->graph).invalidated = true;
  throw Error(VRAMPOOL_DRIVER_ERROR, "the simulated device refused the id of a capturing stream");
}

void SimulatedStreams::hold(Stream stream, Context context, bool held) {
  find(stream, context)->held = held;
  run_ready_work();
}

void SimulatedStreams::queue(Stream stream, Context context, Work work) {
  const QueuePtr& queue = find(stream, context);
  if (queue->graph) return graphs_.at(queue->graph).work.push_back(std::move(work));
  check_order(queue, work);
  push(queue, {std::move(work), {}});
}

void SimulatedStreams::push(const QueuePtr& queue, Step step) {
  queue->steps.push_back(std::move(step));
  busy_.insert(queue);
  run_ready_work();
}

void SimulatedStreams::check_order(const QueuePtr& queue, const Work& work) {
  Marks earlier;
  add_predecessors(earlier, queue, queue->queued());
  for (const QueuePtr& other : busy_)
    for (uint64_t step = std::max(earlier[other], other->finished); step < other->queued(); ++step)
      if (conflict(work, other->steps[step - other->finished].work))
        return violations.push_back("two streams use the same bytes in no order");
}

void SimulatedStreams::add_predecessors(Marks& marks, const QueuePtr& queue, uint64_t steps) {
  uint64_t known = std::max(marks[queue], queue->finished);
  if (steps <= known) return;
  marks[queue] = steps;
  for (uint64_t step = known; step < steps; ++step)
    for (const auto& [other, count] : queue->steps[step - queue->finished].awaited)
      add_predecessors(marks, other, count);
}

void SimulatedStreams::forbid(Address start, size_t size) {
  auto inside = [&](const Access& access) {
    return access.start < start + size && start < access.start + access.size;
  };
  for (const QueuePtr& queue : busy_)
    for (Step& step : queue->steps)
      if (std::ranges::any_of(step.work.accesses, inside)) {
        violations.emplace_back("memory was unmapped under queued work");
        step.work = {};
      }
}

Event SimulatedStreams::record_event(Stream stream, Context context, double time) {
  Event event = ++serial_;
  record_again(event, stream, context);
  events_[event].time = time;
  return event;
}

void SimulatedStreams::record_again(Event event, Stream stream, Context context) {
  const QueuePtr& queue = find(stream, context);
  events_[event] = {{{queue, queue->queued()}}, queue->graph};
}

Event SimulatedStreams::record_device_event(int device, const std::set<uint32_t>& unseen) {
  auto is_covered = [&](const QueuePtr& queue) {
    return queue->context.device == device && !unseen.contains(queue->context.number);
  };
  bool capturing = false;
  for (const QueuePtr& queue : capturing_)
    if (is_covered(queue)) capturing = graphs_.at(queue->graph).invalidated = true;
  if (capturing) return 0;
  Recording& recording = events_[++serial_];
  for (const QueuePtr& queue : busy_)
    if (is_covered(queue)) recording.marks[queue] = queue->queued();
  return serial_;
}

double SimulatedStreams::seconds_between(Event start, Event end) const {
  if (!has_finished(end)) throw Error(VRAMPOOL_DRIVER_ERROR, "the simulated event has not finished");
  return events_.at(end).time - events_.at(start).time;
}

void SimulatedStreams::synchronize(Stream stream, Context context) {
  Event event = record_event(stream, context);
  wait_on_host(event);
  destroy_event(event);
}

void SimulatedStreams::wait_on_host(Event event) {
  if (has_finished(event)) return;
  ++host_waits;
  finish(events_.at(event).marks);
  run_ready_work();
}

void SimulatedStreams::wait_on_stream(Stream stream, Context context, Event event) {
  const QueuePtr& queue = find(stream, context);
  const Recording& recording = events_.at(event);
  if (recording.graph) {
    queue->graph = recording.graph;
    if (stream > kPerThreadStream) capturing_.insert(queue);
  } else if (queue->graph) {
    graphs_.at(queue->graph).invalidated = true;
  } else if (!reached(recording.marks)) {
    ++stream_waits;
    push(queue, {{}, recording.marks});
  }
}

void SimulatedStreams::finish_all() {
  for (const QueuePtr& queue : busy_) finish({{queue, queue->queued()}});
  busy_.clear();
}

bool SimulatedStreams::reached(const Marks& marks) {
  return std::ranges::all_of(marks, [](const auto& mark) { return mark.first->finished >= mark.second; });
}

void SimulatedStreams::finish(const Marks& marks) {
  for (const auto& [queue, count] : marks)
    while (queue->finished < count) {
      finish(queue->steps.front().awaited);
      if (const auto& run = queue->steps.front().work.run) run();
      queue->steps.pop_front();
      ++queue->finished;
    }
}

void SimulatedStreams::run_ready_work() {
  for (bool ran = true; std::exchange(ran, false);)
    for (const QueuePtr& queue : busy_)
      while (!queue->held && !queue->steps.empty() && reached(queue->steps.front().awaited)) {
        finish({{queue, queue->finished + 1}});
        ran = true;
      }
  std::erase_if(busy_, [](const QueuePtr& queue) { return queue->steps.empty(); });
}

void SimulatedStreams::begin_capture(Stream stream, Context context) {
  if (stream <= kPerThreadStream || is_capturing(stream, context))
    refuse("this stream can't begin a capture");
  const QueuePtr& queue = find(stream, context);
  graphs_[queue->graph = ++serial_];
  capturing_.insert(queue);
}

uint64_t SimulatedStreams::end_capture(Stream stream, Context context) {
  uint64_t graph = find(stream, context)->graph;
  if (!graph) refuse("this stream is not capturing");
  for (const QueuePtr& queue : capturing_)
    if (queue->graph == graph) queue->graph = 0;
  std::erase_if(capturing_, [](const QueuePtr& queue) { return !queue->graph; });
  if (!graphs_.at(graph).invalidated) return graph;
  destroy_graph(graph);
  throw Error(VRAMPOOL_DRIVER_ERROR, "the capture was invalidated");
}

bool SimulatedStreams::has_blocking_capture(Context context) const {
  return std::ranges::any_of(
      capturing_, [&](const QueuePtr& queue) { return queue->is_blocking && queue->context == context; });
}

uint64_t SimulatedStreams::capture_id(Stream stream, Context context) {
  uint64_t graph = find(stream, context)->graph;
  return graph && !graphs_.at(graph).invalidated ? graph : 0;
}

void SimulatedStreams::when_graph_is_gone(Stream capturing, Context context, std::function<void()> callback) {
  graphs_.at(find(capturing, context)->graph).callbacks.push_back(std::move(callback));
}

void SimulatedStreams::destroy_graph(uint64_t graph) {
  for (const auto& callback : graphs_.at(graph).callbacks) callback();
  graphs_.erase(graph);
}

}  // namespace vrampool::core
