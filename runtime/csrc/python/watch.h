// Notices what the host changes between two calls. Holding an object keeps its address its own.
#pragma once

#include <cstring>
#include <vector>

#include "dlpack.h"

namespace tilegrad {

// Calls `visit` with a dict's keys and values, the content of a cell or a context variable, or the
// items of anything else, while it gives true.
template <typename Visit>
bool each_item(PyObject* container, Visit visit) {
  if (PyDict_Check(container)) {
    PyObject *key, *value;
    for (Py_ssize_t left = PyDict_GET_SIZE(container), position = 0; left; --left) {
      PyDict_Next(container, &position, &key, &value);
      if (!visit(key) || !visit(value)) return false;
    }
  } else if (PyList_Check(container)) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(container); ++i) {
      if (!visit(PyList_GET_ITEM(container, i))) return false;
    }
  } else if (PyCell_Check(container)) {
    return !PyCell_GET(container) || visit(PyCell_GET(container));
  } else if (PyContextVar_CheckExact(container)) {
    PyObject* value;
    PyContextVar_Get(container, Py_Ellipsis, &value);
    return visit(pybind11::reinterpret_steal<pybind11::object>(value).ptr());
  } else {
    for (const auto item : pybind11::handle(container)) {
      if (!visit(item.ptr())) return false;
    }
  }
  return true;
}

// A number that changes whenever a dict does, or 0. Since Python 3.13, not all writes change it.
inline uint64_t version_of([[maybe_unused]] PyObject* container) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  if (PyDict_Check(container)) return reinterpret_cast<PyDictObject*>(container)->ma_version_tag;
#pragma GCC diagnostic pop
#endif
  return 0;
}

// Most containers in a model are tables of hooks that have none, so these get a loop of their own.
class Empty {
 public:
  static const Py_ssize_t* size_of(PyObject* container) {
    if (PyDict_Check(container)) return &reinterpret_cast<PyDictObject*>(container)->ma_used;
    return PySet_Check(container) ? &reinterpret_cast<PySetObject*>(container)->used : nullptr;
  }

  explicit Empty(pybind11::handle container)
      : container_(container.cast<pybind11::object>()), size_(size_of(container.ptr())) {}

  bool holds() const { return *size_ == 0; }

 private:
  pybind11::object container_;
  const Py_ssize_t* size_;
};

class Contents {
 public:
  explicit Contents(pybind11::handle container)
      : container_(container.cast<pybind11::object>()), version_(version_of(container.ptr())) {
    each_item(container.ptr(), [&](PyObject* item) {
      items_.push_back(pybind11::reinterpret_borrow<pybind11::object>(item));
      return true;
    });
  }

  bool holds() const {
    if (version_ && version_ == version_of(container_.ptr())) return true;
    auto next = items_.begin();
    const auto is_next = [&](PyObject* item) {
      return next != items_.end() && next++->ptr() == item;
    };
    return each_item(container_.ptr(), is_next) && next == items_.end();
  }

 private:
  pybind11::object container_;
  uint64_t version_;
  std::vector<pybind11::object> items_;
};

// Some of a dict's entries, and that it gains none. Each is found by its position, without hashing.
class Entries {
 public:
  Entries(pybind11::handle table, const pybind11::object& keys)
      : table_(table.cast<pybind11::dict>()),
        version_(version_of(table.ptr())),
        size_(table_.size()) {
    PyObject *key, *value;
    for (Py_ssize_t left = size_, position = 0; left; --left) {
      PyDict_Next(table_.ptr(), &position, &key, &value);
      const bool is_wanted = keys.contains(pybind11::handle(key));
      if (is_wanted || left == 1) {  // a new key would come last
        entries_.push_back({position - 1, held(key), held(is_wanted ? value : nullptr)});
      }
    }
  }

  bool holds() const {
    if (version_ && version_ == version_of(table_.ptr())) return true;
    if (PyDict_GET_SIZE(table_.ptr()) != size_) return false;
    PyObject *key, *value;
    Py_ssize_t position = 0;
    for (const auto& entry : entries_) {
      position = entry.position;
      if (!PyDict_Next(table_.ptr(), &position, &key, &value) || key != entry.key.ptr())
        return false;
      if (entry.value && value != entry.value.ptr()) return false;
    }
    return !PyDict_Next(table_.ptr(), &position, &key, &value);
  }

 private:
  struct Entry {
    Py_ssize_t position;
    pybind11::object key, value;
  };

  static pybind11::object held(PyObject* object) {
    return pybind11::reinterpret_borrow<pybind11::object>(object);
  }

  pybind11::dict table_;
  uint64_t version_;
  Py_ssize_t size_;
  std::vector<Entry> entries_;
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
        const pybind11::list& fields, const pybind11::list& entries) {
    for (const auto container : containers) {
      if (const auto size = Empty::size_of(container.ptr()); size && !*size) {
        empty_.emplace_back(container);
      } else {
        contents_.emplace_back(container);
      }
    }
    for (const auto pair : entries) {
      entries_.emplace_back(pair.cast<pybind11::tuple>()[0], pair.cast<pybind11::tuple>()[1]);
    }
    for (const auto tensor : tensors) {
      const auto view = view_of(tensor.ptr());
      if (!(sees_tensors_ = view.has_value())) break;
      layouts_.emplace_back(tensor, *view);
      for (const auto name : fields) {
        const auto value = pybind11::getattr(tensor, name);
        fields_.push_back({tensor.cast<pybind11::object>(), name.cast<pybind11::object>(), value});
        if (PyDict_Check(value.ptr())) contents_.emplace_back(value);
        if (value.ptr() == Py_False) break;  // the hooks of a tensor without a gradient do nothing
      }
    }
  }

  bool holds() const {
    return sees_tensors_ && all(empty_) && all(entries_) && all(contents_) && all(layouts_) &&
           all(fields_);
  }

 private:
  template <typename Parts>
  static bool all(const Parts& parts) {
    for (const auto& part : parts) {
      if (!part.holds()) return false;
    }
    return true;
  }

  std::vector<Empty> empty_;
  std::vector<Contents> contents_;
  std::vector<Entries> entries_;
  std::vector<Layout> layouts_;
  std::vector<Field> fields_;
  bool sees_tensors_ = true;
};

// A bare C function, since pybind11's dispatch would cost more than most watches do.
inline pybind11::object watch(const pybind11::list& containers, const pybind11::list& tensors,
                              const pybind11::list& fields, const pybind11::list& entries) {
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
  const pybind11::capsule owner(new Watch(containers, tensors, fields, entries),
                                [](void* made) { delete static_cast<Watch*>(made); });
  return pybind11::reinterpret_steal<pybind11::object>(PyCFunction_New(&definition, owner.ptr()));
}

}  // namespace tilegrad
