// Letting other Python threads run.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace tilewright::python {

/// Gives up the interpreter's lock for as long as it lives.
///
/// Once the interpreter is shutting down, a daemon thread that asks for the lock is made to unwind,
/// which would abort the process from here. Such a thread sleeps instead, until the process ends.
class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace tilewright::python
