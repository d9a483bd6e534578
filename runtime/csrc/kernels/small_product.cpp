// Gemm, for matrices so small that onnxruntime's would mostly be getting ready.

#include "products.h"

namespace tilegrad {
namespace {

void small_gemm(Call& call, bool flips_a, bool flips_b) {
  const Tensor &first = call.input(0), &second = call.input(1);
  require(first.shape.size() == 2 && second.shape.size() == 2, "both operands must be matrices");
  Index rows = first.shape[flips_a], columns = second.shape[!flips_b];
  const Index depth = first.shape[!flips_a];
  Strided a{first.as<float>(rows * depth), first.shape[1], 1};
  Strided b{second.as<float>(depth * columns), second.shape[1], 1};
  if (flips_a) a = a.transposed();
  if (flips_b) b = b.transposed();
  const float* bias = call.input_count() > 2 ? call.input(2).as<float>(columns) : nullptr;
  float* result = call.output<float>(0, {rows, columns});

  // Packing a transposed operand is slow, so the product is turned over if the other is smaller.
  const bool turns = flips_b && rows < columns;
  const Index height = turns ? columns : rows, width = turns ? rows : columns;
  const Index step = round_up(width, kPanel);
  float* memory = scratch<Strided>((depth + height) * step);
  float* sums = !turns && step == columns ? result : memory + depth * step;
  const Packed right(memory, turns ? a.transposed() : b, depth, width);
  multiply(turns ? b.transposed() : a, right, height, width, depth, sums, step);
  for (Index i = 0; i < rows; ++i) {
    float* row = result + i * columns;
    for (Index j = 0; turns && j < columns; ++j) row[j] = sums[j * step + i];
    if (!turns && sums != result) std::copy_n(sums + i * step, columns, row);
    for (Index j = 0; bias && j < columns; ++j) row[j] += bias[j];
  }
}

Kernel make(const Attributes& attributes) {
  const bool flips_a = attributes.integer("transA"), flips_b = attributes.integer("transB");
  return [=](Call& call) { small_gemm(call, flips_a, flips_b); };
}

const Operator kOperator{"SmallGemm", {Type::kFloat}, make};

}  // namespace
}  // namespace tilegrad
