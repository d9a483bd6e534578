// Tells Python which builds of the kernel library this processor can run.

#include <pybind11/pybind11.h>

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
  module.def("instruction_sets", instruction_sets, "The usable instruction sets, fastest first.");
}
