// A product's operand or result: a matrix, or elements that two tables pick out of an array. A
// convolution's windows are the second kind, and only the block that is being packed is ever
// stored.
#pragma once

#include "lanes.h"
#include "matrix.h"

namespace tilegrad {

class Operand {
 public:
  Operand() = default;
  Operand(Matrix plain, Index item_step = 0) : matrix(plain), step_(item_step) {}

  // Element [row][column] lies at `lines[row] + places[column]`. With a `period`, the lines are
  // close together, and the places move on by the same distance after so many.
  Operand(Numbers array, const Shape& lines, const Shape& places, Index item_step, Index period = 0)
      : matrix{array.data, array.type, 0, 1},
        step_(item_step),
        period_(period),
        lines_(lines.data()),
        places_(places.data()) {}

  bool is_plain() const { return !lines_; }

  Operand transposed() const {
    Operand flipped = *this;
    flipped.matrix = matrix.transposed();
    return flipped;
  }

  Operand from(Index row, Index column) const {
    Operand rest = *this;
    if (is_plain()) return rest.matrix = matrix.from(row, column), rest;
    if (matrix.column_step != 1) std::swap(row, column);
    return rest.lines_ += row, rest.places_ += column, rest;
  }

  // Of a batch.
  Operand item(Index number) const {
    Operand own = *this;
    own.matrix = matrix.after(number * step_);
    return own;
  }

  Lookahead ahead(Index row, Index column, Index rows, Index columns, Index steps) const {
    if (is_plain()) return {matrix.from(row, column).unpicked(), rows, columns, steps};
    if (!period_ || columns <= period_ || matrix.column_step != 1) return {};
    const Index *lines = lines_ + row, *places = places_ + column;
    Matrix runs = matrix.after(lines[0] + places[0]);
    runs.row_step = places[period_] - places[0];
    return {runs, columns / period_ + 1, lines[rows - 1] - lines[0] + kLanes, steps};
  }

  // In floats, for `block`.
  Index room(Index rows, Index columns) const {
    return is_plain() ? 0 : (rows + 3 * kLanes) * (columns + 3 * kLanes);
  }

  Matrix block(Index row, Index column, Index rows, Index columns, float* room) const {
    if (is_plain()) return matrix.from(row, column);
    if (matrix.column_step != 1)
      return transposed().block(column, row, columns, rows, room).transposed();
    const Matrix copy{room, matrix.type, round_up(columns, 2 * kLanes), 1};
    matrix.typed([&](auto* from) {
      gather(from, lines_ + row, places_ + column, rows, columns,
             reinterpret_cast<decltype(from)>(room), copy.row_step);
    });
    return copy;
  }

  // Stores `value(i, j, count)`, the vector from column j on of the block's row i.
  template <typename Value>
  void scatter(Index row, Index column, Index rows, Index columns, const Value& value) const {
    matrix.typed([&](auto* to) {
      const Index *lines = lines_ + row, *places = places_ + column;
      for (Index j = 0, count; j < columns; j += count) {
        const Index most = std::min<Index>(kLanes, columns - j);
        if ((count = run(places + j, most)) > 1) {
          for (Index i = 0; i < rows; ++i) {
            store(to + lines[i] + places[j], value(i, j, count), count);
            prefetch(to, lines[i] + places[j] + 12 * kLanes);  // of the next block
          }
          continue;
        }
#if defined(__AVX512F__)
        if ((count = run(places + j, most, 2)) > 2) {
          for (Index i = 0; i < rows; ++i)
            store_spaced(to + lines[i] + places[j], value(i, j, count), count);
          continue;
        }
#endif
        count = most;
        for (Index i = 0; i < rows; ++i) {
          std::remove_reference_t<decltype(*to)> lanes[kLanes];
          store(lanes, value(i, j, count));
          for (Index lane = 0; lane < count; ++lane) to[lines[i] + places[j + lane]] = lanes[lane];
        }
      }
    });
  }

  Matrix matrix{};

 private:
  // How many of the places are neighbours, or a `step` apart.
  static Index run(const Index* places, Index most, Index step = 1) {
    Index count = 1;
    while (count < most && places[count] == places[0] + count * step) ++count;
    return count;
  }

#if defined(__AVX512F__)
  // To every other place, as the gradient of a strided convolution does.
  template <typename T>
  static void store_spaced(T* to, Floats x, Index count) {
    const uint32_t mask = 0x55555555u >> 2 * (kLanes - count);
    if constexpr (std::is_same_v<T, BFloat16>) {
      _mm512_mask_storeu_epi16(to, mask, __m512i(Words(rounded(x)) >> 16));
    } else {
      const Ints lanes = lane_numbers() / 2;
      _mm512_mask_storeu_ps(to, mask, picked(x, x, lanes));
      if (mask >> kLanes)
        _mm512_mask_storeu_ps(to + kLanes, mask >> kLanes, picked(x, x, lanes + kLanes / 2));
    }
  }
#endif

  // Each vector is put together from runs.
  template <typename T>
  static void gather(const T* from, const Index* lines, const Index* places, Index rows,
                     Index columns, T* to, Index step) {
    constexpr Index kRows = 8, kWhole = kPerVector<T>;
    Index last[kRows];  // the room takes whole groups of rows
    for (Index i = 0; i < kRows; ++i) last[i] = lines[std::min(rows - rows % kRows + i, rows - 1)];
    for (Index column = 0; column < columns; column += kWhole) {
      Index starts[kWhole], runs = 0;
      LaneRange<T> lanes[kWhole];
      for (Index j = 0, width = std::min(kWhole, columns - column), count; j < width; j += count) {
        count = run(places + column + j, width - j);
        starts[runs] = places[column + j], lanes[runs++] = {j, count};
      }
      for (Index first = 0; first < rows; first += kRows) {
        Floats vectors[kRows] = {};
        const Index* own = first + kRows <= rows ? lines + first : last;
        prefetch(from, starts[0] + own[kRows - 1] + 8 * kWhole);  // of the next block
        for (Index r = 0; r < runs; ++r) {
#pragma GCC unroll 8
          for (Index i = 0; i < kRows; ++i)
            vectors[i] = lanes[r].loaded(vectors[i], from + starts[r] + own[i]);
        }
#pragma GCC unroll 8
        for (Index i = 0; i < kRows; ++i)
          std::memcpy(to + (first + i) * step + column, &vectors[i], sizeof(Floats));
      }
    }
  }

  Index step_ = 0, period_ = 0;
  const Index *lines_ = nullptr, *places_ = nullptr;
};

}  // namespace tilegrad
