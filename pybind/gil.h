// Letting other Python threads run during native work.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace kiln::python {

class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

  ~GilReleased() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Before 3.14, Python ends a daemon thread that comes back during shutdown by unwinding its
      // stack, which from a destructor would abort the process. Later versions wait here too.
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

template <typename Work>
auto WithoutGil(const Work& work) {
  const GilReleased released;
  return work();
}

// Takes the GIL, unless this thread has it.
class GilHeld {
 public:
  GilHeld() {
    try {
      state_ = PyGILState_Ensure();
    } catch (...) {
      while (true) pause();  // as above
    }
  }
  GilHeld(const GilHeld&) = delete;
  GilHeld& operator=(const GilHeld&) = delete;
  ~GilHeld() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace kiln::python
