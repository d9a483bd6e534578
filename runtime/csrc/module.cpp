// What the runtime's Python needs from C++. native/_native.pyi describes each name.

#include <pybind11/pybind11.h>

#include "python/arguments.h"
#include "python/host.h"
#include "python/watch.h"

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

}  // namespace

PYBIND11_MODULE(_native, module) {
  using namespace tilegrad;
  using pybind11::arg, pybind11::list;
  module.def("instruction_sets", instruction_sets);
  module.def("host_callback", host_callback);
  module.def("take_host_failure", take_host_failure);
  module.def("traits_key", traits_key);
  pybind11::class_<Buffers>(module, "Buffers")
      .def(pybind11::init<list>())
      .def("fill", &Buffers::fill);
  module.def("watch", watch, arg("containers"), arg("tensors") = list(), arg("fields") = list(),
             arg("entries") = list());
}
