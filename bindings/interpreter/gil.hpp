// Letting go of the GIL and taking it back, safely while the interpreter exits.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace vrampool::python {

// An exiting Python ends a daemon thread that asks for the GIL by unwinding its stack, which aborts the
// process at the first C++ destructor. This parks the thread instead, as Python 3.14 does. `call` must not
// throw. Not inlined, because a noexcept caller would drop the guard.
template <class Call>
[[gnu::noinline]] void park_at_exit(Call call) {
  struct Guard {
    bool has_returned = false;
    ~Guard() {
      while (!has_returned) pause();
    }
  } guard;
  call();
  guard.has_returned = true;
}

class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  ~GilReleased() {
    park_at_exit([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

class GilHeld {
 public:
  GilHeld() {
    park_at_exit([&] { state_ = PyGILState_Ensure(); });
  }
  GilHeld(const GilHeld&) = delete;
  ~GilHeld() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace vrampool::python
