// Gemm, where onnxruntime's would mostly be getting ready: for small matrices, and for a few rows
// times a transposed weight, which it would pack anew in every step.

#include "products.h"

namespace tilegrad {
namespace {

constexpr Index kColumnsPerTask = 48, kWorthThreads = 1 << 18;  // the second in multiplications
constexpr Index kMostRows = 256, kLongestRow = 4096;

struct Product {
  Strided a, b;
  Index rows, columns, depth;
  const float* bias;
  float* result;
};

void directly(const Product& p) {
  const Scratch memory(Packed::size(p.depth, p.columns));
  const Packed b(memory.data(), p.b, p.depth, p.columns);
  multiply(p.a, b, p.rows, p.columns, p.depth, p.result, p.columns, {p.bias, 0, 1});
}

// The transposed product, in which the large operand is read from where it lies. The result grows
// by it, unless it `is_first`.
void turned_over(Call& call, const Product& p, bool is_first) {
  const Scratch memory(Packed::size(p.depth, p.rows));
  const Packed a(memory.data(), p.a.transposed(), p.depth, p.rows);
  call.parallel(ceil_div(p.columns, kColumnsPerTask), [&](Index task) {
    const Index first = task * kColumnsPerTask, step = round_up(p.rows, kLanes);
    const Index count = std::min(kColumnsPerTask, p.columns - first);
    const Scratch of_sums(count * step);
    float *sums = of_sums.data(), *result = p.result + first;
    if (!is_first) transpose(result, p.columns, p.rows, count, sums, step, step);
    multiply(p.b.transposed().from(first, 0), a, count, p.rows, p.depth, sums, step,
             {is_first ? nullptr : sums, step, 1});
    transpose(sums, step, count, p.rows, result, p.columns, count);
    for (Index i = 0; is_first && p.bias && i < p.rows; ++i) {
      for (Index j = 0; j < count; ++j) result[i * p.columns + j] += p.bias[first + j];
    }
  });
}

// A size may turn out far larger than was expected. Blocks then stay in the cache, and keep the
// rounding of a deep product small.
void in_blocks(Call& call, const Product& p) {
  const Index depths = p.a.column_step == 1 ? kLongestRow : kMostRows;
  for (Index row = 0; row < p.rows; row += kMostRows) {
    for (Index k = 0; k < p.depth; k += depths) {
      const Product block{p.a.from(row, k),
                          p.b.from(k, 0),
                          std::min(kMostRows, p.rows - row),
                          p.columns,
                          std::min(depths, p.depth - k),
                          p.bias,
                          p.result + row * p.columns};
      turned_over(call, block, k == 0);
    }
  }
}

void small_gemm(Call& call, bool flips_a, bool flips_b) {
  const Tensor &first = call.input(0), &second = call.input(1);
  require(first.shape.size() == 2 && second.shape.size() == 2, "both operands must be matrices");
  const Index rows = first.shape[flips_a], columns = second.shape[!flips_b];
  const Index depth = first.shape[!flips_a];
  const Strided a{first.as<float>(rows * depth), first.shape[1], 1};
  const Strided b{second.as<float>(depth * columns), second.shape[1], 1};
  const Product product{flips_a ? a.transposed() : a,
                        flips_b ? b.transposed() : b,
                        rows,
                        columns,
                        depth,
                        call.input_count() > 2 ? call.input(2).as<float>(columns) : nullptr,
                        call.output<float>(0, {rows, columns})};
  rows * columns * depth > kWorthThreads ? in_blocks(call, product) : directly(product);
}

Kernel make(const Attributes& attributes) {
  const bool flips_a = attributes.integer("transA"), flips_b = attributes.integer("transB");
  return [=](Call& call) { small_gemm(call, flips_a, flips_b); };
}

const Operator kOperator{"SmallGemm", make};

}  // namespace
}  // namespace tilegrad
