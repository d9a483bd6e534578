// Gradients whose standard form is slow: a selection and a scatter.

#include "kernel.h"

namespace tilegrad {
namespace {

void relu_grad(Call& call) {
  const Tensor gradient = call.input(0);
  const Index size = gradient.size();
  const float *g = gradient.as<float>(size), *y = call.input(1).as<float>(size);
  float* result = call.output<float>(0, gradient.shape);
  call.in_ranges(size, 1, [=](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const float passed = g[i];
      result[i] = y[i] <= 0 ? 0 : passed;
    }
  });
}

// One thread adds to each slab, in order, so repeated indices neither race nor round differently.
void gather_grad(Call& call, size_t axis, Index size) {
  const Tensor gradient = call.input(0), index = call.input(1);
  const size_t after = axis + index.shape.size();
  require(axis <= after && after <= gradient.shape.size() && size >= 0, "the axis is out of range");
  const Index slabs = product(gradient.shape, 0, axis), width = product(gradient.shape, after);
  const Index count = index.size();
  const float* g = gradient.as<float>(slabs * count * width);
  Shape rows(index.as<Index>(count), index.as<Index>(count) + count);
  for (Index& row : rows) row += row < 0 ? size : 0;
  require(all_below(rows.data(), count, size), "an index is out of range");

  Shape shape = gradient.shape;
  shape.insert(shape.erase(shape.begin() + axis, shape.begin() + after), size);
  float* result = call.output<float>(0, shape);
  call.in_ranges(slabs, (count + size) * width, [&, width](Index begin, Index end) {
    for (Index slab = begin; slab < end; ++slab) {
      float* table = result + slab * size * width;
      std::fill_n(table, size * width, 0.0f);
      for (Index i = 0; i < count; ++i) {
        const float* from = g + (slab * count + i) * width;
        float* to = table + rows[i] * width;
        for (Index j = 0; j < width; ++j) to[j] += from[j];
      }
    }
  });
}

const Operator kOperators[] = {
    {"ReluGrad", {Type::kFloat}, [](const Attributes&) { return Kernel(relu_grad); }},
    {"GatherGrad",
     {Type::kFloat},
     [](const Attributes& attributes) -> Kernel {
       const Index axis = attributes.integer("axis"), size = attributes.integer("size");
       return [=](Call& call) { gather_grad(call, axis, size); };
     }},
};

}  // namespace
}  // namespace tilegrad
