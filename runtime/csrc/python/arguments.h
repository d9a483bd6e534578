// Quick ways to recognise and to take a call's arguments, where all are plain tensors.
#pragma once

#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "dlpack.h"

namespace tilegrad {

inline pybind11::object traits_key(const pybind11::tuple& arguments, const pybind11::type& kind) {
  static PyObject* const kNeedsGradient = PyUnicode_InternFromString("requires_grad");
  static PyObject* const kHooks = PyUnicode_InternFromString("_backward_hooks");
  static PyObject* const kTable = PyUnicode_InternFromString("__dict__");
  std::string key;
  const auto add = [&](const auto* data, size_t count) {
    key.append(reinterpret_cast<const char*>(data), count * sizeof *data);
  };
  for (const auto argument : arguments) {
    if (!PyObject_TypeCheck(argument.ptr(), reinterpret_cast<PyTypeObject*>(kind.ptr()))) {
      return pybind11::none();
    }
    const auto view = view_of(argument.ptr());
    if (!view || !pybind11::getattr(argument, kHooks, Py_False).is_none()) return pybind11::none();
    if (PyObject_IsTrue(pybind11::getattr(argument, kTable).ptr())) return pybind11::none();
    key += pybind11::getattr(argument, kNeedsGradient).is(pybind11::handle(Py_True));
    add(&view->device_type, 1);
    add(&view->device_number, 1);
    add(&view->type, 1);
    add(&view->rank, 1);
    add(view->shape, view->rank);
    add(view->strides, view->rank);
    int32_t first = 0;  // of the places where this very tensor stands
    while (PyTuple_GET_ITEM(arguments.ptr(), first) != argument.ptr()) ++first;
    add(&first, 1);
  }
  return pybind11::bytes(key);
}

class Buffers {
 public:
  explicit Buffers(const pybind11::list& arrays) : arrays_(arrays) {
    for (const auto array : arrays) {
      const auto address = array.attr("ctypes").attr("data").cast<uintptr_t>();
      places_.emplace_back(reinterpret_cast<void*>(address), array.attr("nbytes").cast<int64_t>());
    }
  }

  bool fill(const pybind11::list& tensors) const {
    // DLPack does not tell that PyTorch has yet to negate the elements.
    static PyObject* const kIsNegated = PyUnicode_InternFromString("is_neg");
    if (tensors.size() != places_.size()) return false;
    for (size_t i = 0; i < places_.size(); ++i) {
      PyObject* tensor = PyList_GET_ITEM(tensors.ptr(), i);
      const auto view = view_of(tensor);
      if (!view || !view->data || !view->is_on_host()) return false;
      if (contiguous_bytes(*view) != places_[i].second) return false;
      PyObject* is_negated = PyObject_CallMethodNoArgs(tensor, kIsNegated);
      if (!is_negated) throw pybind11::error_already_set();
      Py_DECREF(is_negated);
      if (is_negated != Py_False) return false;
      std::memcpy(places_[i].first, view->data, places_[i].second);
    }
    return true;
  }

 private:
  // -1 if the elements are not in order.
  static int64_t contiguous_bytes(const View& view) {
    int64_t count = 1;
    for (int i = view.rank; i--; count *= view.shape[i]) {
      if (view.shape[i] > 1 && view.strides[i] != count) return -1;
    }
    return count * view.type.bits / 8;
  }

  pybind11::list arrays_;
  std::vector<std::pair<void*, int64_t>> places_;
};

}  // namespace tilegrad
