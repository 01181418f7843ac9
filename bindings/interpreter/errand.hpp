// Running Python for a thread that does not hold the GIL. Taking it there could deadlock with that thread's
// own locks, or with a caller that holds the GIL and waits for it. So another thread takes it, and the first
// waits only so long.
#pragma once

#include <functional>

namespace vrampool::python {

// The task's result, or false if it did not finish in time. A task that has not begun by then never runs.
bool run_errand(std::function<bool()> task);
// Before the interpreter exits, after which no new thread may ask for the GIL. Needs the GIL.
void end_errands();

}  // namespace vrampool::python
