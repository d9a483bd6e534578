// What the runtime's Python needs from C++: which builds of the kernel library this processor can
// run, and a check that every call of a model makes.

#include <pybind11/pybind11.h>

#include <utility>
#include <vector>

namespace {

pybind11::list instruction_sets() {
  pybind11::list names;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.append("avx2");
#endif
  names.append("baseline");
  return names;
}

// Whether lists and dicts still hold the very same objects. Holding those keeps their addresses.
class ContentWatch {
 public:
  explicit ContentWatch(const pybind11::list& containers) {
    for (const pybind11::handle container : containers) {
      const bool is_dict = PyDict_Check(container.ptr());
      if (!is_dict && !PyList_Check(container.ptr()))
        throw pybind11::type_error("not a list or dict");
      PyObject* items = is_dict ? PyDict_Values(container.ptr()) : PySequence_List(container.ptr());
      if (!items) throw pybind11::error_already_set();
      watched_.emplace_back(pybind11::reinterpret_borrow<pybind11::object>(container),
                            pybind11::reinterpret_steal<pybind11::list>(items));
    }
  }

  bool holds() const {
    for (const auto& [container, items] : watched_) {
      const bool is_dict = PyDict_Check(container.ptr());
      const Py_ssize_t count = PyList_GET_SIZE(items.ptr());
      if (count != (is_dict ? PyDict_Size(container.ptr()) : PyList_GET_SIZE(container.ptr())))
        return false;
      for (Py_ssize_t i = 0, position = 0; i < count; ++i) {
        PyObject* item = is_dict ? nullptr : PyList_GET_ITEM(container.ptr(), i);
        if (is_dict) PyDict_Next(container.ptr(), &position, nullptr, &item);
        if (item != PyList_GET_ITEM(items.ptr(), i)) return false;
      }
    }
    return true;
  }

 private:
  std::vector<std::pair<pybind11::object, pybind11::list>> watched_;
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("instruction_sets", instruction_sets, "The usable instruction sets, fastest first.");
  pybind11::class_<ContentWatch>(module, "ContentWatch")
      .def(pybind11::init<pybind11::list>())
      .def("holds", &ContentWatch::holds);
}
