// The two functions of CuPy's CFunctionAllocator. CuPy calls both with the GIL held.
#include "bindings.hpp"

namespace vrampool::python {
namespace {

struct Hook {
  intptr_t (*current_stream)(int device);
  Owner owner;
  nb::object start_device;  // (device)
  nb::object make_error;    // (size, device, message)
  uint64_t started = 0;     // a bit per device
};

// CuPy passes on a Python error that is set when a C++ exception reaches it.
[[noreturn, gnu::cold]] void raise_in_cupy(Hook& hook, size_t size, int device) {
  try {
    try {
      throw;
    } catch (const Error& error) {
      if (error.status != VRAMPOOL_OUT_OF_MEMORY) {
        set_python_error(error);
      } else {
        set_exception(
            call_python(hook.make_error, "Kiy", static_cast<unsigned long long>(size), device, error.what()));
      }
    }
  } catch (nb::python_error& error) {
    error.restore();
  }
  throw std::runtime_error("vrampool could not allocate");
}

void* allocate(Hook* hook, size_t size, int device) {
  try {
    Pool& pool = process.pool(Kind::device, device);
    if (!(hook->started >> device & 1)) [[unlikely]] {
      call_python(hook->start_device, "i", device);
      hook->started |= uint64_t{1} << device;
    }
    StreamRef stream{static_cast<Stream>(hook->current_stream(device)), StreamRef::Life::passing};
    return reinterpret_cast<void*>(pool.allocate({size, stream, hook->owner, wait_without_gil}));
  } catch (...) {
    raise_in_cupy(*hook, size, device);
  }
}

// The block's stream may be dead by now; this way of freeing never touches it.
void free(Hook*, void* block, int device) noexcept {
  try {
    if (Pool* pool = process.existing_pool(Kind::device, device))
      pool->free(reinterpret_cast<Address>(block));
  } catch (const std::exception&) {
    // The driver has failed. The block stays taken, which is safe.
  }
}

}  // namespace

void bind_cupy_hook(nb::module_& module) {
  module.def("cupy_hook", [](nb::capsule current_stream, Owner owner, nb::object start_device,
                             nb::object make_error) {
    // Cython names the capsule after the function's type.
    std::string type = current_stream.name();
    if (type != "intptr_t (int)") refuse("CuPy's get_stream_ptr has the unexpected type " + type);
    void* function = current_stream.data();
    // Never deleted: arrays are still freed while the interpreter exits.
    auto* hook = new Hook{reinterpret_cast<intptr_t (*)(int)>(function), owner, start_device, make_error};
    return nb::make_tuple(reinterpret_cast<intptr_t>(hook), reinterpret_cast<intptr_t>(allocate),
                          reinterpret_cast<intptr_t>(free));
  });
}

}  // namespace vrampool::python
