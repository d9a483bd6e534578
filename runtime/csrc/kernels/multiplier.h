// The matrix product on one thread, in the widest instructions that its precision has here.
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
    for (Index i = std::min(pace_, left_); i > 0; --i, --left_) {
      __builtin_prefetch(reinterpret_cast<const void*>(row_ + at_), 0, 2);
      if ((at_ += kLine) >= length_) at_ = 0, row_ += row_step_;
    }
  }

 private:
  static constexpr Index kFastest = 16;  // lines a step

  uintptr_t row_ = 0;
  Index row_step_ = 0, length_ = 0, at_ = 0, left_ = 0, pace_ = 0;
};

// Operands are packed as words, each a float or two bfloat16 that are neighbours in depth, and are
// filled up with zeros. A vector of words in depth is a chunk.
//   The left one is  [tile of rows][chunk][row][word].
//   The right one is [strip of columns][word][column].
// Sums are float32, and their order depends on the depth alone.
class Multiplier {
 public:
  static constexpr Index kStrip = kPanel;
  static constexpr Index kRowUnit = 96;  // every tile's rows and every vector's lanes divide it

  // One that `rounds` takes its operands to bfloat16.
  static const Multiplier& of(bool rounds);

  // A thread may multiply while one of these lives.
  class Turn {
   public:
    explicit Turn(const Multiplier& multiplier) : multiplier_(multiplier) { multiplier.start(); }
    ~Turn() { multiplier_.stop(); }

   private:
    const Multiplier& multiplier_;
  };

  Index chunks(Index depth) const { return ceil_div(depth, chunk_depth); }
  Index left_size(Index rows, Index depth) const {
    return round_up(rows, tile_rows) * chunks(depth) * kLanes;
  }
  Index right_size(Index depth, Index columns) const {
    return round_up(columns, kStrip) * chunks(depth) * kLanes;
  }

  virtual void pack_left(Matrix a, Index rows, Index depth, float* to) const = 0;
  virtual void pack_right(Matrix b, Index depth, Index columns, float* to) const = 0;

  // One tile of rows times one strip, with a step of `ahead` for each chunk. `sums` has room for
  // a whole tile, however few the rows.
  // With a `left_step`, the exact multiplier reads plain rows that far apart, and not packed ones.
  virtual void multiply_tile(const float* left, Index left_step, const float* right, Index rows,
                             Index chunks, float* sums, Index sums_step, bool adds,
                             Lookahead& ahead) const = 0;

  // Stores a tile's sums, which are a strip wide, plus a vector for each half of a row.
  virtual void store_tile(const float* sums, Floats first, Floats second, Index rows, Index columns,
                          Matrix to) const = 0;

  // All tiles, into `sums` with room for whole ones. `right` was packed `right_depth` deep.
  void multiply(const float* left, const float* right, Index rows, Index columns, Index depth,
                Index right_depth, float* sums, Index sums_step, bool adds) const {
    const Index own = chunks(depth), words = chunks(right_depth) * kLanes;
    Lookahead none;
    for (Index column = 0; column < columns; column += kStrip) {
      for (Index row = 0; row < rows; row += tile_rows) {
        multiply_tile(left + row * own * kLanes, 0, right + column * words, rows - row, own,
                      sums + row * sums_step + column, sums_step, adds, none);
      }
    }
  }

  const Index tile_rows, chunk_depth;

 protected:
  constexpr Multiplier(Index rows, Index depth) : tile_rows(rows), chunk_depth(depth) {}

  virtual void start() const {}
  virtual void stop() const {}
};

}  // namespace tilegrad
