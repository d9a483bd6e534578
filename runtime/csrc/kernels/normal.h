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
// Each tail's logarithm is a fitted polynomial, which falls without end.
inline Floats normal_below(Floats x) {
  const Floats logarithm =
      polynomial(magnitude(x), -1.61846194e-06f, 2.33852554e-05f, -0.000111800286f, -0.00013287897f,
                 0.00493996675f, -0.036413526f, -0.318291994f, -0.797885906f, -0.693147181f);
  const Floats tail = exponential(logarithm, 0);
  return x < 0 ? tail : 1 - tail;
}

inline Floats gelu_slope(Floats x) {
  constexpr float kRoot = -0.751791525f;  // where the slope changes its sign
  const Floats logarithm =
      polynomial(magnitude(x), -1.34515669e-05f, 0.000241119487f, -0.00197863894f, 0.0101751481f,
                 -0.0379547935f, -0.388645692f, -0.265606363f, -0.693147181f);
  const Floats tail = (1 + magnitude(x) * (1 / kRoot)) * exponential(logarithm, 0);
  return x < 0 ? tail : 1 - tail;
}
#endif

}  // namespace tilegrad
