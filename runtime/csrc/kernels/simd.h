// The widest vector of the instruction set that this file is being compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tilegrad {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

inline Floats load(const float* from) {
  Floats vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

using Ints = int32_t __attribute__((vector_size(sizeof(Floats))));
using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));

inline Floats splat(float x) { return x - Floats{}; }

inline Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// These touch at most `count` elements, which is not negative, for the end of a row.
inline Floats load(const float* from, int64_t count, float rest = 0) {
  if (count >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(splat(rest), (1u << count) - 1, from);
#elif defined(__AVX2__)
  const Ints wanted = lane_numbers() < static_cast<int32_t>(count);
  return wanted ? Floats(_mm256_maskload_ps(from, __m256i(wanted))) : splat(rest);
#else
  Floats vector = splat(rest);
  for (int i = 0; i < count; ++i) vector[i] = from[i];
  return vector;
#endif
}

inline void store(float* to, Floats vector, int64_t count) {
  if (count >= kLanes) return store(to, vector);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, vector);
#else  // AVX2's masked store is slow on AMD's processors
  const char* from = reinterpret_cast<const char*>(&vector);
#pragma GCC unroll 4
  for (int part = kLanes / 2; part; part /= 2) {
    if (!(count & part)) continue;
    std::memcpy(to, from, part * sizeof(float));
    to += part, from += part * sizeof(float);
  }
#endif
}

// Into the second cache. The element need not exist. GCC drops any call to a function that does
// nothing else, so all such functions must be inlined.
template <typename T>
[[gnu::always_inline]] inline void prefetch(const T* array, int64_t at) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(array) + at * sizeof(T)),
                     0, 2);
}

// Picks lanes from two vectors, which are numbered as one.
template <int... Lane>
Floats shuffled(Floats first, Floats second) {
#if defined(__clang__)
  return __builtin_shufflevector(first, second, Lane...);
#else
  return __builtin_shuffle(first, second, Ints{Lane...});
#endif
}

// The same with lanes that are known at run time, each modulo their number.
inline Floats picked(Floats first, Floats second, Ints lanes) {
#if defined(__clang__)
  Floats result;
  for (int i = 0; i < kLanes; ++i)
    result[i] = (lanes[i] & kLanes ? second : first)[lanes[i] & (kLanes - 1)];
  return result;
#else
  return __builtin_shuffle(first, second, lanes);
#endif
}

template <int Distance, size_t... Lane>
Floats swapped(Floats x, std::index_sequence<Lane...>) {
  return shuffled<(Lane ^ Distance)...>(x, x);
}

// Joins the lanes in pairs, the pairs in pairs, and so on.
template <int Distance = kLanes / 2, typename Join>
float joined(Floats x, const Join& join) {
  x = join(x, swapped<Distance>(x, std::make_index_sequence<kLanes>()));
  if constexpr (Distance > 1) return joined<Distance / 2>(x, join);
  return x[0];
}

inline float total(Floats x) {
  return joined(x, [](Floats a, Floats b) { return a + b; });
}

// Decaying moments end up denormal, which x86 computes many times slower. While one of these
// lives, its thread rounds them to zero; the caller's mode is then restored.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace tilegrad
