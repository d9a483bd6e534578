// Gemm and MatMul.

#include <cstring>
#include <utility>

#include "multiplication.h"
#include "products.h"
#include "zero_rows.h"

namespace tilegrad {
namespace {

constexpr Index kMostDirect = 1 << 18, kLeastToSpare = 1 << 22;  // in multiplications
constexpr Index kDeepestDirect = 1024;  // longer sums are more accurate in blocks

struct Settings {
  bool flips_a, flips_b, rounds, has_term;
  Type result_type;
};

Multiplication described(Call& call, const Settings& s) {
  const Tensor &a = call.input(0), &b = call.input(1);
  require(a.shape.size() >= 2 && b.shape.size() >= 2, "both operands must be matrices");
  const Index rows = a.shape.end()[s.flips_a - 2], depth = a.shape.end()[!s.flips_a - 2],
              columns = b.shape.end()[!s.flips_b - 2];
  Shape shape = a.shape.size() < b.shape.size() ? b.shape : a.shape;
  shape.end()[-2] = rows, shape.back() = columns;
  const Index batch = product(shape, 0, shape.size() - 2);
  const auto operand = [&](const Tensor& x, Index size, bool flips) {
    const bool has_items = x.shape.size() > 2;
    const Matrix matrix = Matrix::of(x, has_items ? batch * size : size, x.shape.back());
    return Operand(flips ? matrix.transposed() : matrix, has_items ? size : 0);
  };
  Multiplication m{batch,
                   rows,
                   columns,
                   depth,
                   s.rounds,
                   operand(a, rows * depth, s.flips_a),
                   operand(b, depth * columns, s.flips_b),
                   {{call.output<void>(0, shape), s.result_type, columns, 1}, rows * columns}};
  const size_t count = call.input_count() - 2 * s.has_term;
  if (count > 2) m.bias = Matrix::of(call.input(2), columns, 0);
  if (s.has_term) {
    const Tensor &left = call.input(count), &right = call.input(count + 1);
    require(shape.size() == 2 && left.shape.size() == 2 && !s.flips_a, "only matrices take a term");
    const Index rank = left.shape[1];
    m.term = {Matrix::of(left, rows * rank, rank), Matrix::of(right, rank * columns, columns),
              rank};
    if (s.flips_b) m.term.b = Matrix::of(right, rank * columns, rank).transposed();
  }
  for (const Operand& x : {m.a, m.b, m.result, m.bias.matrix.data ? m.bias : m.a})
    require(s.rounds || x.matrix.type == Type::kFloat, "only a product that rounds takes bfloat16");
  if (b.shape.size() == 2 && !s.flips_a) m.rows *= std::exchange(m.batch, 1);
  return m;
}

// Packing the left operand would be most of a small product's time.
void directly(const Multiplication& m) {
  const bool is_in_place = Packed::can_stay(m.b.matrix.floats(), m.columns);
  const Scratch memory(is_in_place ? 0 : Packed::size(m.depth, m.columns));
  for (Index i = 0; i < m.batch; ++i) {
    const Strided right = m.b.item(i).matrix.floats();
    const Packed b = is_in_place ? Packed(right) : Packed(memory.data(), right, m.depth, m.columns);
    multiply(m.a.item(i).matrix.floats(), b, m.rows, m.columns, m.depth,
             static_cast<float*>(m.result.item(i).matrix.data), m.columns, m.bias.matrix.floats());
  }
}

void without_zero_rows(Call& call, Multiplication m, const Settings& s) {
  Matrix &a = m.a.matrix, &b = m.b.matrix;
  const Matrix all = m.result.matrix;
  ZeroRows spared;
  if (!s.flips_a) spared = {call, a, m.rows, m.depth};
  if (s.flips_a && !s.flips_b) spared = {call, a.transposed(), m.depth, m.rows, b, m.columns};
  const auto has_term = [&](Index row) {
    return !all_in_row(m.term.a, row, m.term.depth, [](float x) { return x == 0; });
  };
  if (!spared.others.empty() && m.term.depth) {
    if (has_term(spared.others.back()) ||
        std::any_of(spared.zeros.begin(), spared.zeros.end(), has_term))
      spared = {};
  }
  if (!spared.others.empty()) {
    m.term.a.picks = spared.others.data();
    a.picks = (s.flips_a ? b : m.result.matrix).picks = spared.others.data();
    (s.flips_a ? m.depth : m.rows) = spared.others.size();
  }
  m.run(call);
  call.in_ranges(s.flips_a ? 0 : spared.zeros.size(), m.columns, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      std::memcpy(all.from(spared.zeros[i], 0).data, all.from(spared.others.back(), 0).data,
                  m.columns * all.width());
    }
  });
}

template <bool HasTerm>
Kernel make(const Attributes& attributes) {
  const Settings settings{attributes.integer("transA") != 0, attributes.integer("transB") != 0,
                          attributes.integer("rounds") != 0, HasTerm,
                          attributes.integer("narrow") ? Type::kBFloat16 : Type::kFloat};
  return [=](Call& call) {
    const Multiplication m = described(call, settings);
    const Index work = m.batch * m.rows * m.columns * m.depth;
    if (work <= kMostDirect && m.depth <= kDeepestDirect && !m.rounds && !HasTerm)
      return directly(m);
    if (work >= kLeastToSpare && m.batch == 1 && std::min({m.rows, m.depth, m.columns}) > 1)
      return without_zero_rows(call, m, settings);
    m.run(call);
  };
}

// The second adds the product of its last two operands. The right one lies as the first's does.
const Operator kOperators[] = {{"Product", make<false>}, {"ProductAndTerm", make<true>}};

}  // namespace
}  // namespace tilegrad
