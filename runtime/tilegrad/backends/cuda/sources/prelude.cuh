// What comes before each kernel. It includes none of CUDA's headers, which NVRTC does not have.
// INDEX is a type that holds all places, and all pointers are multiples of ALIGNMENT.

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, count)                          \
  extern "C" __global__ void __launch_bounds__(threads) \
      NAME(const __grid_constant__ Words<count> words)

#include "halves.cuh"

using Index = INDEX;
using Wrapping = unsigned long long;

union Word {
  DEVICE operator Index() const { return number; }
  template <typename T>
  DEVICE operator T*() const {
    __builtin_assume(__isGlobal(address));
    return static_cast<T*>(address);
  }

  long long number;
  void* address;
};

template <int kCount>
struct Words {
  Word at[kCount];
};

template <typename T>
constexpr int kAlignment = ALIGNMENT == 1  ? sizeof(T)
                           : sizeof(T) < 4 ? 4 * sizeof(T)
                                           : 16;

// Neighbours, which one instruction loads or stores.
template <typename T>
struct alignas(kAlignment<T>) Four {
  T at[4];
};

template <typename T>
DEVICE Four<T>& four(const T* values, Index i) {
  return static_cast<Four<T>*>(__builtin_assume_aligned(values, kAlignment<T>))[i];
}

// With `all.at[item]`, the compiler would load each by itself.
template <typename T>
DEVICE T item_of(const Four<T>& all, int item) {
  return item == 0 ? all.at[0] : item == 1 ? all.at[1] : item == 2 ? all.at[2] : all.at[3];
}

struct Share {
  int part;
  Index block;
};

template <int kParts>
DEVICE Share share_of(const Word* ends) {
  int part = 0;
#pragma unroll
  for (int step = 256; step; step /= 2) {
    if (step >= kParts) continue;
    if (part + step < kParts && ends[part + step - 1].number <= blockIdx.x) part += step;
  }
  return {part, Index(blockIdx.x - (part ? ends[part - 1].number : 0))};
}

// A kernel holds these as floats. It rounds each once, so storing one changes nothing.
struct Float16 {
  static DEVICE float rounded(float x) { return float16_value(float16_bits(x)); }
  DEVICE void operator=(float x) { bits = float16_bits(x); }
  DEVICE operator float() const { return float16_value(bits); }

  unsigned short bits;
};

struct BFloat16 {
  static DEVICE float rounded(float x) {
    unsigned bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.f));
#else
    bits = x != x ? 0x7FC00000 : (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
#endif
    return __uint_as_float(bits);
  }
  DEVICE void operator=(float x) { bits = __float_as_uint(x) >> 16; }
  DEVICE operator float() const { return __uint_as_float(unsigned(bits) << 16); }

  unsigned short bits;
};

DEVICE float infinity() { return __uint_as_float(0x7F800000); }
DEVICE float not_a_number() { return __uint_as_float(0x7FC00000); }
DEVICE bool is_within(Index i, Index size) { return 0 <= i && i < size; }

DEVICE long long integer_power(long long base, long long exponent) {
  if (exponent < 0) return base == -1 && exponent % 2 ? -1 : base == 1 || base == -1;
  Wrapping result = 1;
  for (Wrapping factor = base; exponent; exponent /= 2, factor *= factor) {
    if (exponent % 2) result *= factor;
  }
  return result;
}

DEVICE unsigned mix(unsigned x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}

// The same bits as the expansion in operators/random.py.
DEVICE float uniform(Wrapping seed, Wrapping step, unsigned stream, unsigned place) {
  const unsigned offset = mix(mix(mix(seed) + step) + stream) + 1;
  const unsigned salt = mix(mix(mix((seed >> 32) + stream + 1) + step) + (step >> 32));
  return (mix(mix(place + offset) ^ salt) >> 8) * 0x1p-24f;
}

struct Sum {
  DEVICE long long operator()(long long a, long long b) const { return Wrapping(a) + b; }
  template <typename T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Product {
  DEVICE long long operator()(long long a, long long b) const { return Wrapping(a) * b; }
  template <typename T>
  DEVICE T operator()(T a, T b) const {
    return a * b;
  }
};

// These two keep NaN.
struct Max {
  template <typename T>
  DEVICE T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};

struct Min {
  template <typename T>
  DEVICE T operator()(T a, T b) const {
    return a < b || a != a ? a : b;
  }
};

DEVICE void* slots_of_the_block() {
  __shared__ double slots[1024];
  return slots;
}

struct Row {
  Index number;
  bool is_real;
};

// The threads that share a row. They lie kSpacing apart in their block.
template <int kLanes, int kSpacing>
struct Team {
  static constexpr int kSpan = kLanes * kSpacing;

  static DEVICE int lane() { return threadIdx.x / kSpacing % kLanes; }

  // Threads beyond the last row repeat it, since all must take part in `combined`.
  static DEVICE Row row(Index block, Index rows) {
    const Index first = block * Index(blockDim.x / kLanes);
    const Index number = first + Index(threadIdx.x / kSpan * kSpacing + threadIdx.x % kSpacing);
    const Index row = number < rows ? number : rows - 1;
    __builtin_assume(row >= 0);
    return {row, number < rows};
  }

  template <typename T, typename Combine>
  static DEVICE T combined(T x, Combine combine) {
#pragma unroll
    for (int apart = kSpacing; apart < kSpan && apart < 32; apart *= 2) {
      x = combine(x, __shfl_xor_sync(~0u, x, apart));
    }
    if (kSpan <= 32) return x;
    T* slots = static_cast<T*>(slots_of_the_block());
    slots[threadIdx.x] = x;
    __syncthreads();
    const int first = threadIdx.x / kSpan * kSpan + threadIdx.x % kSpacing;
    x = slots[first];
#pragma unroll
    for (int apart = 32; apart < kSpan; apart += 32) x = combine(x, slots[first + apart]);
    __syncthreads();
    return x;
  }
};
