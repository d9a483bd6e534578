// Matrix products on one thread, for kernels whose matrices fit in its cache.
#pragma once

#include "kernel.h"
#include "simd.h"

namespace tilegrad {

constexpr Index kPanel = 2 * kLanes;

struct Strided {
  const float* data;
  Index row_step, column_step;

  Strided transposed() const { return {data, column_step, row_step}; }
};

// The right operand of products, as panels of `kPanel` columns that are padded with zeros.
class Packed {
 public:
  static Index size(Index rows, Index columns) { return rows * round_up(columns, kPanel); }

  Packed(float* memory, Strided from, Index rows, Index columns) : data_(memory), rows_(rows) {
    for (Index first = 0; first < columns; first += kPanel) {
      const Index width = std::min(kPanel, columns - first);
      for (Index row = 0; row < rows; ++row, memory += kPanel) {
        const float* source = from.data + row * from.row_step + first * from.column_step;
        if (width == kPanel && from.column_step == 1) {
          std::memcpy(memory, source, sizeof(float) * kPanel);
        } else {
          for (Index i = 0; i < kPanel; ++i)
            memory[i] = i < width ? source[i * from.column_step] : 0;
        }
      }
    }
  }

  const float* panel(Index column) const { return data_ + column * rows_; }

 private:
  const float* data_;
  Index rows_;
};

template <int Rows>
void multiply_tile(Strided a, const float* b, Index depth, float* c, Index c_step, bool adds) {
  Floats sums[Rows][2] = {};
  for (Index k = 0; k < depth; ++k, b += kPanel, a.data += a.column_step) {
    const Floats left = load(b), right = load(b + kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      sums[row][0] += a.data[row * a.row_step] * left;
      sums[row][1] += a.data[row * a.row_step] * right;
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row, c += c_step) {
    store(c, adds ? sums[row][0] + load(c) : sums[row][0]);
    store(c + kLanes, adds ? sums[row][1] + load(c + kLanes) : sums[row][1]);
  }
}

// c = a b, or c += a b. The rows of c need room for whole panels.
inline void multiply(Strided a, const Packed& b, Index rows, Index columns, Index depth, float* c,
                     Index c_step, bool adds = false) {
  constexpr decltype(&multiply_tile<1>) kTiles[] = {multiply_tile<1>, multiply_tile<2>,
                                                    multiply_tile<3>, multiply_tile<4>,
                                                    multiply_tile<5>, multiply_tile<6>};
  for (Index column = 0; column < columns; column += kPanel) {
    for (Index row = 0, height; row < rows; row += height) {
      height = rows - row == 8 ? 4 : std::min<Index>(6, rows - row);  // two rows alone are slow
      kTiles[height - 1]({a.data + row * a.row_step, a.row_step, a.column_step}, b.panel(column),
                         depth, c + row * c_step + column, c_step, adds);
    }
  }
}

}  // namespace tilegrad
