// Gemm, for matrices so small that onnxruntime's would mostly be getting ready.

#include "products.h"

namespace tilegrad {
namespace {

void small_gemm(Call& call, bool flips_a, bool flips_b) {
  const Tensor &first = call.input(0), &second = call.input(1);
  require(first.shape.size() == 2 && second.shape.size() == 2, "both operands must be matrices");
  const Index rows = first.shape[flips_a], columns = second.shape[!flips_b];
  const Index depth = first.shape[!flips_a];
  Strided a{first.as<float>(rows * depth), first.shape[1], 1};
  Strided b{second.as<float>(depth * columns), second.shape[1], 1};
  if (flips_a) a = a.transposed();
  if (flips_b) b = b.transposed();
  const float* bias = call.input_count() > 2 ? call.input(2).as<float>(columns) : nullptr;
  float* result = call.output<float>(0, {rows, columns});
  const Packed right(scratch<Packed>(Packed::size(depth, columns)), b, depth, columns);
  multiply(a, right, rows, columns, depth, result, columns, {bias, 0, 1});
}

Kernel make(const Attributes& attributes) {
  const bool flips_a = attributes.integer("transA"), flips_b = attributes.integer("transB");
  return [=](Call& call) { small_gemm(call, flips_a, flips_b); };
}

const Operator kOperator{"SmallGemm", {Type::kFloat}, make};

}  // namespace
}  // namespace tilegrad
