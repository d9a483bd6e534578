// Uniform numbers and dropout.

#include "generator.h"

namespace tilegrad {
namespace {

// Stores `element(x, position)` for each vector x of the first operand.
template <typename Element>
void for_each(Call& call, Element element) {
  const Tensor input = call.input(0);
  const float* x = input.as<float>(input.size());
  float* result = call.output<float>(0, input.shape);
  call.in_ranges(input.size(), 1, [=](Index begin, Index end) {
    const Element local = element;
    for (Index i = begin; i < end; i += kLanes)
      store(result + i, local(load(x + i, end - i), i), end - i);
  });
}

Kernel uniform(const Attributes& attributes) {
  return [stream = attributes.integer("stream")](Call& call) {
    const Generator generator(call.input(1), stream);
    for_each(call, [=](Floats, Index position) { return generator.uniform(position); });
  };
}

Kernel dropout(const Attributes& attributes) {
  return [stream = attributes.integer("stream"), rate = attributes.real("rate")](Call& call) {
    const Generator generator(call.input(1), stream);
    for_each(call, [=](Floats x, Index position) { return x * generator.dropout(position, rate); });
  };
}

const Operator kOperators[] = {
    {"SeededUniform", uniform},
    {"SeededDropout", dropout},
};

}  // namespace
}  // namespace tilegrad
