// A block that a Python object owns. It is native so that no exception, Ctrl-C included, can come between
// taking the block and owning it, and so that host memory can serve memoryview().
#include "bindings.hpp"

namespace vrampool::python {
namespace {

class Allocation {
 public:
  Allocation(PoolName pool, size_t size, std::optional<Stream> stream, int owner, bool knows_its_uses)
      : pool_(pool),
        size_(size),
        start_(pool->allocate({size, stream_of(stream), process.owners.checked(owner), wait_without_gil,
                               false, knows_its_uses})) {}
  Allocation(const Allocation&) = delete;

  ~Allocation() {
    if (!freed_ || users_ > 0) release_quietly();  // Ctrl-C may have kept a borrower from giving it back
  }

  Address start() const {
    if (freed_) refuse("this buffer was freed already");
    return start_;
  }
  size_t size() const { return size_; }
  bool is_freed() const { return freed_; }

  // While views or copies still use the block, it goes back only after the last of them.
  void free(std::optional<Stream> stream) {
    if (start() && stream && users_ > 0) process.record_stream(start_, stream_of(stream), Match::start);
    bool has_guards = !process.is_forked() && pool_->setting().has_guards;
    if (has_guards) Guards::take_report();
    if (users_ == 0 && !release(stream)) unknown_pointer(start_);
    freed_ = true;
    if (std::string report = has_guards ? Guards::take_report() : ""; !report.empty())
      throw Error(VRAMPOOL_DRIVER_ERROR, report + ". The block is freed now");
  }

  // The caller knows that no work on the block is left.
  void free_finished() {
    has_finished_ = true;
    free(std::nullopt);
  }

  Address borrow() {
    Address address = start();
    ++users_;
    return address;
  }
  void give_back() {
    if (--users_ == 0 && freed_) release_quietly();
  }

  static int export_bytes(PyObject* self, Py_buffer* view, int flags) noexcept {
    Allocation* allocation = nb::inst_ptr<Allocation>(self);
    try {
      if (!nb::inst_ready(self) || allocation->pool_.kind == Kind::device) {
        PyErr_SetString(PyExc_TypeError, "the host can't touch device memory: use read() and write()");
        return -1;
      }
      static char nothing;
      void* bytes = allocation->start() ? reinterpret_cast<void*>(allocation->start_) : &nothing;
      if (PyBuffer_FillInfo(view, self, bytes, static_cast<Py_ssize_t>(allocation->size_), 0, flags))
        return -1;
      allocation->borrow();
      return 0;
    } catch (const Error& error) {
      set_python_error(error);
      return -1;
    }
  }

 private:
  bool release(std::optional<Stream> stream = std::nullopt) {
    if (has_finished_) return process.free(start_, StreamRef{0, StreamRef::Life::finished});
    return process.free(start_, stream ? stream_of(stream) : kOwnStream);
  }

  // There is nobody to tell. If the driver has failed, the block stays taken, which is safe.
  void release_quietly() noexcept {
    ignoring_failure([&] { release(); });
  }

  PoolName pool_;
  size_t size_;
  Address start_;
  int users_ = 0;
  bool freed_ = false, has_finished_ = false;
};

void release_bytes(PyObject* self, Py_buffer*) noexcept { nb::inst_ptr<Allocation>(self)->give_back(); }

PyType_Slot buffer_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(Allocation::export_bytes)},
                              {Py_bf_releasebuffer, reinterpret_cast<void*>(release_bytes)},
                              {0, nullptr}};

}  // namespace

void bind_allocation(nb::module_& module) {
  nb::class_<Allocation>(module, "Allocation", nb::type_slots(buffer_slots))
      .def(nb::init<PoolName, size_t, std::optional<Stream>, int, bool>(), "pool"_a, "size"_a,
           "stream"_a.none(), "owner"_a, "knows_its_uses"_a = false)
      .def_prop_ro("ptr", &Allocation::start, "The block's address.")
      .def_prop_ro("nbytes", &Allocation::size, "The size that was asked for.")
      .def_prop_ro("_is_freed", &Allocation::is_freed)
      .def("_free", &Allocation::free, "stream"_a.none())
      .def("_free_finished", &Allocation::free_finished)
      .def("_borrow", &Allocation::borrow)
      .def("_give_back", &Allocation::give_back);
  module.def("fence_ahead", [](PoolName pool) { pool->fence_ahead(); }, WithoutGil());
}

}  // namespace vrampool::python
