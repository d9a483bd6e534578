// The cross-entropy of one row of logits, and its gradient.
#pragma once

#include <cmath>
#include <cstring>

#include "functions.h"

namespace tilegrad {

inline const Index* labels_in(const Tensor& given, Index count, Index classes, Index ignored) {
  const Index* labels = given.as<Index>(count);
  for (Index i = 0; i < count; ++i)
    require(labels[i] == ignored || all_below(labels + i, 1, classes), "a label is out of range");
  return labels;
}

inline bool is_finite(Numbers x, Index count) {
  return std::isfinite(sum_over(count, [=](Index i, Index left) { return x.get(i, left); }));
}

class Softmax {
 public:
  // Stores exp(x - the row's maximum) in whole vectors, and meanwhile fetches the next row.
  Softmax(Numbers x, Index classes, float* powers) : x_(x), classes_(classes), powers_(powers) {
    Floats peaks = splat(-kInfinity);
    each_vector(classes,
                [&](Index i, Index left) { peaks = larger(peaks, x.get(i, left, -kInfinity)); });
    peak_ = joined(peaks, larger);
    sum_ = sum_over(classes, [=, peak = peak_](Index i, Index left) {
      const Floats power = exponential(x.get(i, left, -kInfinity) - peak);
      x.prefetch(classes + i);
      store(powers + i, power);
      return power;
    });
  }

  float loss(Index label) const { return std::log(sum_) - (x_.get(label, 1)[0] - peak_); }

  // `to` may be the row itself.
  void gradient(Index label, float g, Numbers to) const {
    const float factor = g / sum_, *powers = powers_;
    each_vector(classes_, [=](Index i, Index left) { to.put(i, load(powers + i) * factor, left); });
    to.put(label, splat(powers[label] * factor - g), 1);
  }

 private:
  Numbers x_;
  Index classes_;
  const float* powers_;
  float peak_, sum_;
};

}  // namespace tilegrad
