// The cross-entropy of each row of [rows, classes], and its gradient. Both are zero for a row
// whose label is the ignored one.

#include "cross_entropy.h"

namespace tilegrad {
namespace {

struct Rows {
  Rows(const Tensor& input, const Tensor& targets, Index ignored) : shape(input.shape) {
    require(shape.size() == 2, "the logits must be a matrix");
    count = shape[0], classes = shape[1];
    logits = Numbers::of(input, count * classes);
    labels = labels_in(targets, count, classes, ignored);
  }

  Numbers operator[](Index row) const { return logits + row * classes; }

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
      const Index label = rows.labels[i];
      losses[i] = label == ignored ? 0 : Softmax(rows[i], rows.classes, powers.data()).loss(label);
    }
  });
}

void cross_entropy_grad(Call& call, Index ignored, bool narrow) {
  const Rows rows(call.input(1), call.input(2), ignored);
  const float* g = call.input(0).as<float>(rows.count);
  const Numbers result = Numbers::output(call, 0, rows.shape, narrow);
  call.in_ranges(rows.count, rows.classes, [&](Index begin, Index end) {
    [[maybe_unused]] const FlushDenormals flush;
    const Scratch powers(rows.classes + kLanes);
    for (Index i = begin; i < end; ++i) {
      const Numbers to = result + i * rows.classes;
      const bool counts = rows.labels[i] != ignored;
      if (counts || !is_finite(rows[i], rows.classes)) {  // a NaN may have to pass
        Softmax(rows[i], rows.classes, powers.data())
            .gradient(counts ? rows.labels[i] : 0, counts ? g[i] : 0, to);
      } else {
        std::memset(to.data, 0, rows.classes * to.width());
      }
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
