// What the norms share. The input is [outer, sets, channels, inner]. Each set has its own
// statistics, and the scale is [period, channels], where set s takes row s % period.
#pragma once

#include "functions.h"

namespace tilegrad {

struct NormLayout {
  explicit NormLayout(const Attributes& attributes) : epsilon(attributes.real("epsilon")) {
    const Shape sizes = attributes.integers("sizes");
    require(sizes.size() == 5 && *std::min_element(sizes.begin(), sizes.end()) >= 0,
            "the sizes are invalid");
    outer = sizes[0], sets = sizes[1], channels = sizes[2], inner = sizes[3], period = sizes[4];
    count = outer * channels * inner;
  }

  // Each set is one row, which the scale runs along.
  bool is_layer() const { return inner == 1 && outer == 1 && period == 1; }

  float epsilon;
  Index outer, sets, channels, inner, period, count;
};

// Of one set, or of a set in each lane.
struct Moments {
  // `average(center, term)` is the mean of `term(x - center)`.
  template <typename Average>
  Moments(float epsilon, const Average& average) {
    const auto plain = [](Floats offset) { return offset; };
    const auto squared = [](Floats offset) { return offset * offset; };
    mean = average(Floats{}, plain), variance = average(mean, squared);
    const Ints is_far = mean * mean > 16 * variance;  // the mean's rounding would show
    if (total(is_far ? splat(1) : Floats{})) {
      mean = is_far ? mean + average(mean, plain) : mean;
      variance = average(mean, squared);
    }
    reciprocal = 1 / root(variance + epsilon);
  }

  Floats mean, variance, reciprocal;
};

struct Normalizing {
  // The addend is added to the result, before that is rectified.
  void finish(Floats result, Index at, Index left) const {
    if (addend) result += load(addend + at, left);
    y.put(at, rectifies ? relu(result) : result, left);
  }

  Numbers x, y;
  const float *scale, *bias, *addend;
  float *means, *variances;
  bool rectifies;
};

// Some sets' shares of the scale's and the bias's gradients are added to the last two.
struct NormGradients {
  Numbers g, x, of_x;
  const float* scale;
  float *of_scale, *of_bias;
};

void normalize_rows(const NormLayout&, Normalizing, Index begin, Index end);
void gradients_of_rows(const NormLayout&, NormGradients, Index begin, Index end);

}  // namespace tilegrad
