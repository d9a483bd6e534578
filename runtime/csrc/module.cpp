// What the runtime's Python needs from C++. native/_native.pyi describes each name.

#include <pybind11/pybind11.h>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "python/arguments.h"
#include "python/host.h"
#include "python/watch.h"

namespace {

// Linux lets a process use AMX's registers once it has asked.
[[maybe_unused]] bool may_use_tiles() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  const bool has_bfloat16 = __get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 22 & 1;
  return has_bfloat16 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

pybind11::list instruction_sets() {
  pybind11::list names;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
#if defined(TILEGRAD_BFLOAT16)
    if (__builtin_cpu_supports("avx512bf16")) {
      // Intel's processors multiply float32 vectors faster than bfloat16 ones.
      names.insert(__builtin_cpu_is("intel") ? 1 : 0, "avx512_bf16");
      if (may_use_tiles()) names.insert(0, "amx");
    }
#endif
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
