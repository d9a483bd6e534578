// A view of a matrix, as products take their operands.
#pragma once

#include "bfloat16.h"
#include "products.h"

namespace tilegrad {

// Of float32 or bfloat16. One of the two steps is 1.
struct Matrix {
  void* data;
  Type type;
  Index row_step, column_step;
  const Index* picks = nullptr;  // if it has only these places along the axis of the longer step

  static Matrix of(const Tensor& tensor, Index size, Index row_step) {
    void* data = tensor.type == Type::kBFloat16 ? static_cast<void*>(tensor.as<BFloat16>(size))
                                                : tensor.as<float>(size);
    return {data, tensor.type, row_step, 1};
  }

  Index width() const { return type == Type::kFloat ? sizeof(float) : sizeof(BFloat16); }
  Matrix transposed() const { return {data, type, column_step, row_step, picks}; }
  Matrix after(Index elements) const {
    return {data ? static_cast<char*>(data) + elements * width() : data, type, row_step,
            column_step, picks};
  }
  Matrix from(Index row, Index column) const {
    if (!picks) return after(row * row_step + column * column_step);
    Matrix rest = after(column_step == 1 ? column : row);
    rest.picks += column_step == 1 ? row : column;
    return rest;
  }

  // From the first pick on, with all the places after it.
  Matrix unpicked() const {
    Matrix all = after(picks ? *picks * std::max(row_step, column_step) : 0);
    all.picks = nullptr;
    return all;
  }

  Strided floats() const {
    require(!data || type == Type::kFloat, "an operand has the wrong type");
    return {static_cast<const float*>(data), row_step, column_step};
  }

  // Calls `action` with a pointer of the right type.
  template <typename Action>
  void typed(const Action& action) const {
    type == Type::kFloat ? action(static_cast<float*>(data)) : action(static_cast<BFloat16*>(data));
  }
};

// Brings a matrix into the cache a little at a time, while the one before it is multiplied.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(Matrix matrix, Index rows, Index columns, Index steps) {
    if (matrix.column_step != 1) matrix = matrix.transposed(), std::swap(rows, columns);
    row_ = reinterpret_cast<uintptr_t>(matrix.data), row_step_ = matrix.row_step * matrix.width();
    length_ = row_ % kLine + columns * matrix.width(), row_ -= row_ % kLine;
    left_ = rows * ceil_div(length_, kLine), pace_ = std::min(ceil_div(left_, steps), kFastest);
  }

  void step() {
    if (left_ <= 0) return;
    uintptr_t row = row_;
    Index at = at_;
    for (Index i = 0; i < pace_; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(row + at), 0, 2);
      if ((at += kLine) >= length_) at = 0, row += row_step_;
    }
    row_ = row, at_ = at, left_ -= pace_;
  }

 private:
  static constexpr Index kFastest = 16;  // lines a step

  uintptr_t row_ = 0;
  Index row_step_ = 0, length_ = 0, at_ = 0, left_ = 0, pace_ = 0;
};

struct Lookaheads {
  void step() { left.step(), right.step(), result.step(); }

  Lookahead left, right, result;
};

}  // namespace tilegrad
