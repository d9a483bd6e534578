// The counter-based generator. It gives the same bits as the expansion in operators/random.py.

#include "kernel.h"

namespace tilegrad {
namespace {

uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}

// Stores `element(x, uniform number)` for each x of the first operand; the second is the state.
template <typename Element>
void draw(Call& call, uint32_t stream, Element element) {
  const Tensor input = call.input(0);
  const float* x = input.as<float>(input.size());
  const Index* state = call.input(1).as<Index>(2);
  const uint64_t seed = state[0], step = state[1];
  const uint32_t offset = mix(mix(mix(seed) + step) + stream) + 1;
  const uint32_t salt = mix(mix(mix((seed >> 32) + stream + 1) + step) + (step >> 32));
  float* result = call.output<float>(0, input.shape);
  call.in_ranges(input.size(), 1, [=](Index begin, Index end) {
    const Element local = element;
    uint32_t counter = begin + offset;
    for (Index i = begin; i < end; ++i, ++counter) {
      result[i] = local(x[i], static_cast<int32_t>(mix(mix(counter) ^ salt) >> 8) * 0x1p-24f);
    }
  });
}

Kernel uniform(const Attributes& attributes) {
  return [stream = attributes.integer("stream")](Call& call) {
    draw(call, stream, [](float, float number) { return number; });
  };
}

Kernel dropout(const Attributes& attributes) {
  return [stream = attributes.integer("stream"), rate = attributes.real("rate")](Call& call) {
    const float scale = 1 / (1 - rate);
    draw(call, stream, [=](float x, float number) { return x * (number >= rate ? scale : 0); });
  };
}

const Operator kOperators[] = {
    {"SeededUniform", {Type::kFloat}, uniform},
    {"SeededDropout", {Type::kFloat}, dropout},
};

}  // namespace
}  // namespace tilegrad
