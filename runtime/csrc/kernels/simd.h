// The widest vector of the instruction set that this file is being compiled for.
#pragma once

#include <cstdint>
#include <cstring>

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

// These touch at most `count` elements, for the end of a row.
inline Floats load(const float* from, int64_t count, float rest = 0) {
  if (count >= kLanes) return load(from);
#if defined(__AVX2__) && !defined(__AVX512F__)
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
  for (int i = 0; i < count; ++i) to[i] = vector[i];
}

inline float total(Floats vector) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += vector[i];
  return sum;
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
