// The cross-entropy of each row of [rows, classes], and its gradient. Both are zero for a row
// whose label is the ignored one.

#include <cmath>

#include "functions.h"

namespace tilegrad {
namespace {

struct Exponentials {
  float peak, sum;
};

struct Rows {
  Rows(const Tensor& input, const Tensor& targets, Index ignored) : shape(input.shape) {
    require(shape.size() == 2, "the logits must be a matrix");
    count = shape[0], classes = shape[1];
    logits = Numbers::of(input, count * classes), labels = targets.as<Index>(count);
    for (Index i = 0; i < count; ++i) {
      require(labels[i] == ignored || all_below(labels + i, 1, classes), "a label is out of range");
    }
  }

  // Stores exp(x - the row's maximum) in whole vectors, and meanwhile fetches the next row.
  Exponentials exponentiate(Index row, float* to) const {
    const Numbers x = logits + row * classes;
    Floats peaks = splat(-kInfinity);
    each_vector(classes,
                [&](Index i, Index left) { peaks = larger(peaks, x.get(i, left, -kInfinity)); });
    const float peak = joined(peaks, larger);
    const float sum = sum_over(classes, [=](Index i, Index left) {
      const Floats power = exponential(x.get(i, left, -kInfinity) - peak);
      x.prefetch(classes + i);
      store(to + i, power);
      return power;
    });
    return {peak, sum};
  }

  bool is_finite(Index row) const {
    const Numbers x = logits + row * classes;
    return std::isfinite(sum_over(classes, [=](Index i, Index left) { return x.get(i, left); }));
  }

  const Shape& shape;
  Index count, classes;
  Numbers logits;
  const Index* labels;
};

void cross_entropy(Call& call, Index ignored) {
  const Rows rows(call.input(0), call.input(1), ignored);
  float* losses = call.output<float>(0, {rows.count});
  call.in_ranges(rows.count, rows.classes, [&](Index begin, Index end) {
    const Scratch powers(rows.classes + kLanes);
    for (Index i = begin; i < end; ++i) {
      losses[i] = 0;
      if (rows.labels[i] == ignored) continue;
      const Exponentials row = rows.exponentiate(i, powers.data());
      const float chosen = rows.logits.get(i * rows.classes + rows.labels[i], 1)[0];
      losses[i] = std::log(row.sum) - (chosen - row.peak);
    }
  });
}

void cross_entropy_grad(Call& call, Index ignored, bool narrow) {
  const Rows rows(call.input(1), call.input(2), ignored);
  const float* g = call.input(0).as<float>(rows.count);
  const Numbers result = Numbers::output(call, 0, rows.shape, narrow);
  call.in_ranges(rows.count, rows.classes, [&](Index begin, Index end) {
    [[maybe_unused]] const FlushDenormals flush;
    const Scratch memory(rows.classes + kLanes);
    float* powers = memory.data();
    for (Index i = begin; i < end; ++i) {
      const Numbers to = result + i * rows.classes;
      const Index label = rows.labels[i];
      if (label == ignored && rows.is_finite(i)) {  // else a NaN may have to pass
        std::memset(to.data, 0, rows.classes * to.width());
        continue;
      }
      const float factor = (label == ignored ? 0 : g[i]) / rows.exponentiate(i, powers).sum;
      each_vector(rows.classes,
                  [=](Index k, Index left) { to.put(k, load(powers + k) * factor, left); });
      if (label != ignored) to.put(label, splat(powers[label] * factor - g[i]), 1);
    }
  });
}

// Finds those labels.
void equals_integer(Call& call) {
  const Tensor& input = call.input(0);
  const Index count = input.size(), *x = input.as<Index>(count), y = *call.input(1).as<Index>(1);
  bool* result = call.output<bool>(0, input.shape);
  for (Index i = 0; i < count; ++i) result[i] = x[i] == y;
}

const Operator kOperators[] = {
    {"EqualsInteger", [](const Attributes&) { return Kernel(equals_integer); }},
    {"CrossEntropy",
     [](const Attributes& attributes) -> Kernel {
       return
           [ignored = attributes.integer("ignored")](Call& call) { cross_entropy(call, ignored); };
     }},
    {"CrossEntropyGrad",
     [](const Attributes& attributes) -> Kernel {
       return [ignored = attributes.integer("ignored"), narrow = attributes.integer("narrow")](
                  Call& call) { cross_entropy_grad(call, ignored, narrow); };
     }},
};

}  // namespace
}  // namespace tilegrad
