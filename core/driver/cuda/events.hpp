// Events, whatever context their work is in. One in a primary context is the driver's own handle. Any other
// is a list of the driver's events, each of which counts as finished once its context is gone.
#pragma once

#include "driver/cuda/contexts.hpp"

namespace vrampool::core {

inline CUstream as_stream(Stream stream) { return reinterpret_cast<CUstream>(stream); }

// As Driver's.
class Events {
 public:
  Events(const CudaLibrary& cu, Contexts& contexts) : cu_(cu), contexts_(contexts) {}

  Event record(Stream stream);
  void record_again(Event event, Stream stream);
  Event record_device(int device);
  bool has_finished(Event event) const;
  void wait_on_host(Event event) const;
  void wait_on_stream(Stream stream, Event event) const;
  void destroy(Event event) const noexcept;

 private:
  struct Part {
    CUevent event = nullptr;
    SeparatePtr context;  // null for a primary one
  };
  using Parts = std::vector<Part>;

  // The driver's handles are aligned, so the lowest bit can mark a list.
  static Parts* parts_of(Event event) { return event & 1 ? reinterpret_cast<Parts*>(event - 1) : nullptr; }
  template <class Visit>
  static void for_each_part(Event event, Visit visit);
  template <class Record>
  CUresult fill(Part& part, Record record) const;
  Event pack(Parts parts) const;
  Part record_part(Stream stream);
  CUresult query(const Part& part) const;
  void destroy(const Part& part) const noexcept;

  const CudaLibrary& cu_;
  Contexts& contexts_;
};

}  // namespace vrampool::core
