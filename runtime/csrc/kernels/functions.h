// Elementary functions of vectors, good to a few units in the last place. All pass NaN on.
#pragma once

#include <cmath>
#include <limits>

#include "bfloat16.h"

namespace tilegrad {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kRounder = 0x1.8p23f;  // adding it leaves a whole number in the low bits

inline Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

inline Floats root(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

inline Floats larger(Floats a, Floats b) { return b > a ? b : a; }

inline Floats relu(Floats x) { return x <= 0 ? splat(0) : x; }

// The highest term comes first.
template <typename... Terms>
Floats polynomial(Floats x, float first, Terms... rest) {
  Floats sum = splat(first);
  return ((sum = sum * x + rest), ...);
}

// Of `x` or `most`, whichever is less. Results under 2e-38 may be zero, for denormals are slow.
inline Floats exponential(Floats x, float most = 89) {
  constexpr float kLeast = -87.3f;
#if defined(__AVX512F__)
  const Floats bounded = _mm512_maskz_min_ps(~0, splat(most), x);
#elif defined(__AVX2__)
  const Floats bounded = _mm256_max_ps(splat(kLeast), _mm256_min_ps(splat(most), x));
#else
  const Floats bounded = x > most ? splat(most) : x < kLeast ? splat(kLeast) : x;
#endif
  // The low bits are those of half of 2^n, which is finite at the top and zero at the bottom.
  const Floats shifted = bounded * 1.44269504f + (kRounder + 126), n = shifted - (kRounder + 126);
  const Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  const auto series = [=](float times) {  // fitted to within 4e-9
    return polynomial(r, times * 0.00138145598f, times * 0.0083687357f, times * 0.0416683899f,
                      times * 0.166665205f, times * 0.499999934f, times, times);
  };
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(kLeast), _CMP_NLT_UQ), series(1), n);
#else
  return series(2) * Floats(Words(shifted) << 23);
#endif
}

inline Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

inline Floats hyperbolic_tangent(Floats x) {
  const Floats square = x * x, far = 1 - 2 / (exponential(magnitude(x) * 2) + 1);
  const Floats series = polynomial(square, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f);
  return square < 0.09f ? x * series : x < 0 ? -far : far;
}

constexpr Index kStretch = 128 * kLanes;  // a sum that is short enough for single precision

// Adds `term(i, remaining)` over the vectors of a row. A term must be zero beyond the row's end.
template <typename Term>
[[gnu::always_inline]] inline double sum_over(Index count, const Term& term) {
  double all = 0;
  for (Index start = 0; start < count; start += kStretch) {
    const Index end = std::min(count, start + kStretch);
    Floats even{}, odd{};
    Index i = start;
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      even += term(i, kLanes);
      odd += term(i + kLanes, kLanes);
    }
    for (; i < end; i += kLanes) even += term(i, end - i);
    all += total(even + odd);
  }
  return all;
}

template <typename T>
double row_sum(const T* x, Index count) {
  return sum_over(count, [=](Index i, Index left) { return load(x + i, left); });
}

// Of whole vectors.
inline bool all_finite(const float* x, Index count) {
  Ints largest{};
#pragma GCC unroll 4
  for (Index i = 0; i < count; i += kLanes) {
    const Ints bits = Ints(magnitude(load(x + i)));
    largest = bits > largest ? bits : largest;
  }
  return total(Floats(largest) * 0) == 0;
}

// Calls `action(i, remaining)` for each vector of a row.
template <typename Action>
[[gnu::always_inline]] inline void each_vector(Index count, const Action& action) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) action(i, kLanes);
  if (i < count) action(i, count - i);
}

// Stores `element(i, remaining)` for each vector of a row.
template <typename Element>
void fill_row(float* to, Index count, const Element& element) {
  each_vector(count, [&](Index i, Index left) { store(to + i, element(i, left), left); });
}

}  // namespace tilegrad
