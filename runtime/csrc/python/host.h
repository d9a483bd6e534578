// The kernels' way back into Python.
#pragma once

#include <pybind11/pybind11.h>

#include <utility>

namespace tilegrad {

// Never freed, since Python may be gone by then.
inline PyObject* dispatcher = nullptr;

// No exception can cross onnxruntime, so it waits here for the caller of the step. Python cannot
// do this itself: Ctrl-C may strike before its first line.
inline thread_local PyObject* failure = nullptr;

inline bool call_host(int64_t function, int64_t* request) {
  const pybind11::gil_scoped_acquire lock;
  try {
    if (PyErr_CheckSignals()) throw pybind11::error_already_set();
    if (function) pybind11::handle{dispatcher}(function, reinterpret_cast<uintptr_t>(request));
    return true;
  } catch (const pybind11::error_already_set& error) {
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    Py_XDECREF(std::exchange(failure, error.value().inc_ref().ptr()));
    return false;
  }
}

inline uintptr_t host_callback(const pybind11::object& function) {
  dispatcher = function.inc_ref().ptr();
  return reinterpret_cast<uintptr_t>(call_host);
}

inline pybind11::object take_host_failure() {
  if (!failure) return pybind11::none();
  return pybind11::reinterpret_steal<pybind11::object>(std::exchange(failure, nullptr));
}

}  // namespace tilegrad
