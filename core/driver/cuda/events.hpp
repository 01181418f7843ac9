// Events, whatever context their work is in. Each is a list of the driver's events, and one of those counts
// as finished once its context is gone.
#pragma once

#include "driver/cuda/contexts.hpp"

namespace vrampool::core {

inline CUstream as_stream(Stream stream) { return reinterpret_cast<CUstream>(stream); }

// As Driver's.
class Events {
 public:
  Events(const CudaLibrary& cu, Contexts& contexts) : cu_(cu), contexts_(contexts) {}

  // Takes over an event of the current context, a primary one.
  Event adopt(CUevent event) const;
  Event record(Stream stream, unsigned flags = CU_EVENT_DISABLE_TIMING);
  void record_again(Event event, Stream stream);
  Event record_device(int device);
  bool has_finished(Event event) const;
  double seconds_between(Event start, Event end) const;
  void wait_on_host(Event event) const;
  void wait_on_stream(Stream stream, Event event) const;
  void destroy(Event event) const noexcept;

 private:
  struct Part {
    CUevent event = nullptr;
    SeparatePtr context;  // null for a primary one
    int device = 0;
    uint32_t life = 0;  // of that device's primary context
  };
  using Parts = std::vector<Part>;

  static Parts& parts_of(Event event) { return *reinterpret_cast<Parts*>(event); }
  void stamp(Part& part) const;
  bool is_gone(const Part& part) const;
  // Keeps the part's context from being destroyed meanwhile.
  static std::unique_lock<std::recursive_mutex> hold(const Part& part);
  template <class Record>
  CUresult fill(Part& part, Record record, unsigned flags = CU_EVENT_DISABLE_TIMING) const;
  Event pack(std::span<const Part> parts) const;
  Part record_part(Stream stream, unsigned flags = CU_EVENT_DISABLE_TIMING);
  CUresult query(const Part& part) const;
  void destroy(const Part& part) const noexcept;

  const CudaLibrary& cu_;
  Contexts& contexts_;
};

}  // namespace vrampool::core
