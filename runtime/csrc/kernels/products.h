// Float32 products on one thread that read the left operand in place, for matrices in the cache.
#pragma once

#include <array>

#include "transposing.h"

namespace tilegrad {

constexpr Index kPanel = 2 * kLanes, kTileRows = 6;
constexpr Index kTileVectors = kRegisters / 8;  // in width, of one panel or two

// One of the two steps is 1.
struct Strided {
  const float* data;
  Index row_step, column_step;

  Strided transposed() const { return {data, column_step, row_step}; }
  Strided from(Index row, Index column) const {
    return {data ? data + row * row_step + column * column_step : data, row_step, column_step};
  }
};

// The right operand of products, as panels of `kPanel` columns, with zeros to fill the last vector.
class Packed {
 public:
  static Index size(Index rows, Index columns) { return rows * round_up(columns, kPanel); }

  // Of panels that are packed already.
  Packed(const float* panels, Index rows) : data_(panels), rows_(rows) {}

  // Whole vectors can be read where they lie, unless their rows would collide in the first cache.
  static bool can_stay(Strided matrix, Index columns) {
    return matrix.column_step == 1 && columns % kLanes == 0 && matrix.row_step % 256;
  }

  explicit Packed(Strided matrix) : step(matrix.row_step), data_(matrix.data), rows_(1) {}

  Packed(float* memory, Strided matrix, Index rows, Index columns) : data_(memory), rows_(rows) {
    for (Index first = 0; first < columns; first += kPanel, memory += rows * kPanel) {
      const Index width = std::min(kPanel, columns - first);
      const float* source = matrix.from(0, first).data;
      if (matrix.column_step != 1) {
        transpose(source, matrix.column_step, width, rows, memory, kPanel, round_up(width, kLanes));
        continue;
      }
      for (Index row = 0; row < rows; ++row, source += matrix.row_step) {
        store(memory + row * kPanel, load(source, width));
        if (width > kLanes)
          store(memory + row * kPanel + kLanes, load(source + kLanes, width - kLanes));
      }
    }
  }

  const float* panel(Index column) const { return data_ + column * rows_; }

  Index step = kPanel;  // between a panel's rows

 private:
  const float* data_;
  Index rows_;
};

struct ProductTile {
  Strided a, added;
  const float* panel;
  float* c;
  Index b_step, b_apart, c_step, depth, columns;
};

template <int Rows, int Vectors>
void multiply_tile(const ProductTile& tile) {
  auto [a, added, b, c, b_step, b_apart, c_step, depth, columns] = tile;
  Floats sums[Rows][Vectors] = {};
  for (Index k = 0; k < depth; ++k, b += b_step, a.data += a.column_step) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        sums[row][v] += a.data[row * a.row_step] * load(b + v / 2 * b_apart + v % 2 * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Index at = v * kLanes, left = v + 1 < Vectors ? kLanes : columns - at;
      if (added.data) sums[row][v] += load(added.data + row * added.row_step + at, left);
      store(c + row * c_step + at, sums[row][v], left);
    }
  }
}

template <size_t... N>
constexpr auto product_tiles(std::index_sequence<N...>) {
  return std::array{multiply_tile<N / kTileVectors + 1, N % kTileVectors + 1>...};
}

// c = a b + added. That may be absent, or c itself, and its columns are neighbours.
inline void multiply(Strided a, const Packed& b, Index rows, Index columns, Index depth, float* c,
                     Index c_step, Strided added = {}) {
  static constexpr auto kTiles =
      product_tiles(std::make_index_sequence<kTileVectors * kTileRows>());
  const Index apart = b.panel(kPanel) - b.panel(0);
  for (Index column = 0; column < columns; column += kTileVectors * kLanes) {
    const Index width = std::min(kTileVectors * kLanes, columns - column);
    for (Index row = 0, height; row < rows; row += height) {
      height = rows - row == 8 ? 4 : std::min(kTileRows, rows - row);  // two rows alone are slow
      kTiles[kTileVectors * (height - 1) + (width - 1) / kLanes](
          {a.from(row, 0), added.from(row, column), b.panel(column), c + row * c_step + column,
           b.step, apart, c_step, depth, width});
    }
  }
}

}  // namespace tilegrad
