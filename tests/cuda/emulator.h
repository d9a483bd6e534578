// Runs CUDA kernels on the CPU. Each thread of a block is a fiber, which yields at a barrier.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstring>

using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atanh, std::ceil, std::cos,
    std::cosh, std::erf, std::exp, std::fabs, std::floor, std::fmod, std::log, std::pow, std::rint,
    std::sin, std::sinh, std::sqrt, std::tan, std::tanh;

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(fact)
#define __builtin_assume_aligned(address, bytes) \
  (reinterpret_cast<unsigned long>(address) % bytes ? __builtin_trap() : void(), (void*)address)

struct Extent {
  unsigned x;
};
inline Extent threadIdx, blockIdx, blockDim, gridDim;

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned short float16_bits(float x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}
inline float float16_value(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

namespace fibers {
constexpr int kMost = 1024, kStack = 1 << 16;
inline ucontext_t scheduler, contexts[kMost];
inline char stacks[kMost][kStack];
inline bool is_done;
inline void (*body)();
}  // namespace fibers

inline void __syncthreads() { swapcontext(&fibers::contexts[threadIdx.x], &fibers::scheduler); }

template <typename T>
T __shfl_xor_sync(unsigned, T x, int apart) {
  static T offered[2][fibers::kMost];
  static bool sides[fibers::kMost];
  const bool side = sides[threadIdx.x] ^= 1;  // so that one barrier is enough
  offered[side][threadIdx.x] = x;
  __syncthreads();
  return offered[side][threadIdx.x ^ apart];
}

// All threads meet the same barriers, so if the first meets none, the others need no fibers.
inline void run_block() {
  using namespace fibers;
  is_done = false;
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
    if (is_done) {
      body();
      continue;
    }
    ucontext_t& context = contexts[threadIdx.x];
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, kStack}, context.uc_link = &scheduler;
    makecontext(&context, [] { body(), is_done = true; }, 0);
    swapcontext(&scheduler, &context);
  }
  while (!is_done) {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      swapcontext(&scheduler, &contexts[threadIdx.x]);
    }
  }
}

// Blocks run from the last to the first, an order that no kernel should happen to rely on.
template <typename Words>
void run_grid(void (*kernel)(Words), unsigned blocks, unsigned threads, const void* words) {
  static void (*chosen)(Words);
  static Words given;
  chosen = kernel, std::memcpy(&given, words, sizeof given);
  fibers::body = [] { chosen(given); };
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;) run_block();
}
