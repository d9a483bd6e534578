// The cross-entropy of each row of [rows, classes], and its gradient. Both are zero for a row
// whose label is the ignored one.

#include <cmath>

#include "functions.h"

namespace tilegrad {
namespace {

struct Rows {
  Rows(const Tensor& input, const Tensor& targets, Index ignored) : shape(input.shape) {
    require(shape.size() == 2, "the logits must be a matrix");
    count = shape[0], classes = shape[1];
    logits = input.as<float>(count * classes), labels = targets.as<Index>(count);
    for (Index i = 0; i < count; ++i) {
      require(labels[i] == ignored || all_below(labels + i, 1, classes), "a label is out of range");
    }
  }

  const Shape& shape;
  Index count, classes;
  const float* logits;
  const Index* labels;
};

void cross_entropy(Call& call, Index ignored) {
  const Rows rows(call.input(0), call.input(1), ignored);
  float* losses = call.output<float>(0, {rows.count});
  call.in_ranges(rows.count, rows.classes, [&](Index begin, Index end) {
    const Scratch powers(rows.classes);
    for (Index i = begin; i < end; ++i) {
      losses[i] = 0;
      if (rows.labels[i] == ignored) continue;
      const float* x = rows.logits + i * rows.classes;
      const Exponentials row = exponentiate(x, rows.classes, powers.data());
      losses[i] = std::log(row.sum) - (x[rows.labels[i]] - row.peak);
    }
  });
}

void cross_entropy_grad(Call& call, Index ignored) {
  const Rows rows(call.input(1), call.input(2), ignored);
  const float* g = call.input(0).as<float>(rows.count);
  float* result = call.output<float>(0, rows.shape);
  call.in_ranges(rows.count, rows.classes, [&](Index begin, Index end) {
    [[maybe_unused]] const FlushDenormals flush;
    for (Index i = begin; i < end; ++i) {
      float* to = result + i * rows.classes;
      const float* x = rows.logits + i * rows.classes;
      const bool counts = rows.labels[i] != ignored;
      if (!counts && std::isfinite(row_sum(x, rows.classes))) {  // else a NaN may have to pass
        std::fill_n(to, rows.classes, 0.0f);
        continue;
      }
      const float factor = (counts ? g[i] : 0) / exponentiate(x, rows.classes, to).sum;
      for (Index k = 0; k < rows.classes; ++k) to[k] *= factor;
      if (counts) to[rows.labels[i]] -= g[i];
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

template <void (*Compute)(Call&, Index)>
Kernel make(const Attributes& attributes) {
  return [ignored = attributes.integer("ignored")](Call& call) { Compute(call, ignored); };
}

const Operator kOperators[] = {
    {"EqualsInteger", [](const Attributes&) { return Kernel(equals_integer); }},
    {"CrossEntropy", make<cross_entropy>},
    {"CrossEntropyGrad", make<cross_entropy_grad>},
};

}  // namespace
}  // namespace tilegrad
