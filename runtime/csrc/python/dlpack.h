// Looks at a tensor through DLPack's C exchange interface, which needs no linking against its
// library and costs a fraction of one Python call. These are the parts of version 1 that we read.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>

namespace tilegrad {

struct View {
  bool is_on_host() const { return device_type == 1; }

  char* data;
  int32_t device_type, device_number;
  int32_t rank;
  struct {
    uint8_t code, bits;
    uint16_t lanes;
  } type;
  const int64_t *shape, *strides;
  uint64_t offset;
};

struct Exchange {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*view)(void* tensor, View* view);
};

inline const Exchange* exchange_of(PyTypeObject* type) {
  static PyObject* known_type = nullptr;  // kept alive, so that no other gets its address
  static const Exchange* known = nullptr;
  const pybind11::handle handle(reinterpret_cast<PyObject*>(type));
  if (handle.ptr() != known_type) {
    const auto capsule = pybind11::getattr(handle, "__dlpack_c_exchange_api__", pybind11::none());
    const bool is_valid = PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api");
    Py_XSETREF(known_type, handle.inc_ref().ptr());
    known = is_valid ? pybind11::capsule(capsule).get_pointer<Exchange>() : nullptr;
  }
  return known && known->major == 1 && known->view ? known : nullptr;
}

// Nothing, unless this is a tensor. `exchange` must be its type's.
inline std::optional<View> view_of(PyObject* tensor, const Exchange* exchange) {
  View view;
  if (!exchange) return {};
  if (exchange->view(tensor, &view) != 0) return PyErr_Clear(), std::nullopt;
  if (view.rank && !view.strides) return {};
  view.data += view.offset;
  return view;
}

inline std::optional<View> view_of(PyObject* tensor) {
  return view_of(tensor, exchange_of(Py_TYPE(tensor)));
}

}  // namespace tilegrad
