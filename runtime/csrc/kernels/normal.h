// The standard normal distribution's share below x, and the slope of x times that, within 2e-7.
#pragma once

#include "functions.h"

namespace tilegrad {

#if defined(__AVX512F__)
// A function with f(x) + f(-x) = 1 that has all but vanished at -6. It is a polynomial on each of
// as many pieces as one instruction can choose from.
class Piecewise {
 public:
  explicit Piecewise(double (*function)(double)) {
    for (int piece = 0; piece < kLast; ++piece) {
      double nodes[kTerms], rises[kTerms], terms[kTerms] = {};  // Chebyshev's, and Newton's form
      for (int i = 0; i < kTerms; ++i) {
        nodes[i] = std::cos((i + 0.5) * M_PI / kTerms) / 2;
        rises[i] = function(-(piece + nodes[i]) / kPerUnit);
        for (int j = 0; j < i; ++j) rises[i] = (rises[i] - rises[j]) / (nodes[i] - nodes[j]);
      }
      for (int i = kTerms - 1; i >= 0; --i) {
        for (int j = kTerms - 1; j >= 0; --j)
          terms[j] = (j ? terms[j - 1] : rises[i]) - nodes[i] * terms[j];
      }
      for (int j = 0; j < kTerms; ++j) terms_[j][piece / kLanes][piece % kLanes] = terms[j];
    }
  }

  Floats operator()(Floats x) const {
    const Floats place = _mm512_maskz_min_ps(~0, splat(kLast / kPerUnit), magnitude(x));
    const Floats shifted = place * kPerUnit + kRounder;
    const Floats within = place * kPerUnit - (shifted - kRounder);
    const auto term = [&](int j) { return picked(terms_[j][0], terms_[j][1], Ints(shifted)); };
    Floats tail = term(kTerms - 1);
#pragma GCC unroll 4
    for (int j = kTerms - 2; j >= 0; --j) tail = tail * within + term(j);
    return x < 0 ? tail : 1 - tail;
  }

 private:
  static constexpr int kTerms = 5, kLast = 2 * kLanes - 1;  // the last piece is zero
  static constexpr float kPerUnit = 5;

  Floats terms_[kTerms][2] = {};
};

inline double exactly_below(double x) { return std::erfc(-x * M_SQRT1_2) / 2; }

inline const Piecewise normal_below(exactly_below), finite_gelu_slope([](double x) {
  return exactly_below(x) + x * std::exp(x * x / -2) / std::sqrt(2 * M_PI);
});

inline Floats gelu_slope(Floats x) { return finite_gelu_slope(x) + x * 0; }
#else
inline Floats normal_density(Floats x) { return exponential(x * x * -0.5f) * 0.398942280f; }

// Abramowitz and Stegun's formula 26.2.17.
inline Floats normal_below(Floats x) {
  const Floats t = 1 / (1 + magnitude(x) * 0.2316419f);
  Floats series = t * 1.330274429f - 1.821255978f;
  for (const float term : {1.781477937f, -0.356563782f, 0.319381530f}) series = series * t + term;
  const Floats tail = normal_density(x) * series * t;
  return x < 0 ? tail : 1 - tail;
}

inline Floats gelu_slope(Floats x) { return normal_below(x) + x * normal_density(x); }
#endif

}  // namespace tilegrad
