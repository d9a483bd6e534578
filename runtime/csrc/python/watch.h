// Notices what the host changes between two calls. Holding an object keeps its address its own.
#pragma once

#include <cstring>
#include <vector>

#include "dlpack.h"

namespace tilegrad {

// Calls `visit` with the items of a list, or the keys and values of a dict, while it gives true.
template <typename Visit>
bool each_item(PyObject* container, Visit visit) {
  if (PyList_Check(container)) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(container); ++i) {
      if (!visit(PyList_GET_ITEM(container, i))) return false;
    }
    return true;
  }
  PyObject *key, *value;
  for (Py_ssize_t left = PyDict_GET_SIZE(container), position = 0; left; --left) {
    PyDict_Next(container, &position, &key, &value);
    if (!visit(key) || !visit(value)) return false;
  }
  return true;
}

class Contents {
 public:
  explicit Contents(pybind11::handle container) : container_(container.cast<pybind11::object>()) {
    if (!PyDict_Check(container.ptr()) && !PyList_Check(container.ptr())) {
      throw pybind11::type_error("not a list or dict");
    }
    each_item(container.ptr(), [&](PyObject* item) {
      items_.push_back(pybind11::reinterpret_borrow<pybind11::object>(item));
      return true;
    });
  }

  bool holds() const {
    auto next = items_.begin();
    const auto is_next = [&](PyObject* item) {
      return next != items_.end() && next++->ptr() == item;
    };
    return each_item(container_.ptr(), is_next) && next == items_.end();
  }

 private:
  pybind11::object container_;
  std::vector<pybind11::object> items_;
};

class Layout {
 public:
  Layout(pybind11::handle tensor, const View& view)
      : tensor_(tensor.cast<pybind11::object>()),
        exchange_(exchange_of(Py_TYPE(tensor.ptr()))),
        view_(view),
        shape_(view.shape, view.shape + view.rank),
        strides_(view.strides, view.strides + view.rank) {}

  bool holds() const {
    const auto now = view_of(tensor_.ptr(), exchange_);
    if (!now || now->data != view_.data || now->rank != view_.rank) return false;
    for (int i = 0; i < view_.rank; ++i) {
      if (now->shape[i] != shape_[i] || now->strides[i] != strides_[i]) return false;
    }
    return std::memcmp(&now->type, &view_.type, sizeof view_.type) == 0;
  }

 private:
  pybind11::object tensor_;
  const Exchange* exchange_;
  View view_;
  std::vector<int64_t> shape_, strides_;
};

struct Field {
  bool holds() const { return pybind11::getattr(owner, name).is(value); }

  pybind11::object owner, name, value;
};

class Watch {
 public:
  Watch(const pybind11::list& containers, const pybind11::list& tensors,
        const pybind11::list& fields) {
    for (const auto container : containers) contents_.emplace_back(container);
    for (const auto tensor : tensors) {
      const auto view = view_of(tensor.ptr());
      if (!(sees_tensors_ = view.has_value())) break;
      layouts_.emplace_back(tensor, *view);
      for (const auto name : fields) {
        const auto value = pybind11::getattr(tensor, name);
        fields_.push_back({tensor.cast<pybind11::object>(), name.cast<pybind11::object>(), value});
        if (PyDict_Check(value.ptr())) contents_.emplace_back(value);
      }
    }
  }

  bool holds() const { return sees_tensors_ && all(contents_) && all(layouts_) && all(fields_); }

 private:
  template <typename Parts>
  static bool all(const Parts& parts) {
    for (const auto& part : parts) {
      if (!part.holds()) return false;
    }
    return true;
  }

  std::vector<Contents> contents_;
  std::vector<Layout> layouts_;
  std::vector<Field> fields_;
  bool sees_tensors_ = true;
};

// A bare C function, since pybind11's dispatch would cost more than most watches do.
inline pybind11::object watch(const pybind11::list& containers, const pybind11::list& tensors,
                              const pybind11::list& fields) {
  static PyMethodDef definition{
      "holds",
      [](PyObject* capsule, PyObject*) -> PyObject* {
        try {
          return PyBool_FromLong(
              static_cast<Watch*>(PyCapsule_GetPointer(capsule, nullptr))->holds());
        } catch (pybind11::error_already_set& error) {
          return error.restore(), nullptr;
        }
      },
      METH_NOARGS, nullptr};
  const pybind11::capsule owner(new Watch(containers, tensors, fields),
                                [](void* made) { delete static_cast<Watch*>(made); });
  return pybind11::reinterpret_steal<pybind11::object>(PyCFunction_New(&definition, owner.ptr()));
}

}  // namespace tilegrad
