// Transposes a matrix in squares that fit the registers.
#pragma once

#include "bfloat16.h"

namespace tilegrad {

// Swaps the off-diagonal blocks of this size, and then of each smaller one.
template <int Size, size_t... Lane>
[[gnu::always_inline]] inline void swap_blocks(Floats* rows, std::index_sequence<Lane...> lanes) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    const Floats upper = rows[i], lower = rows[i + Size];
    rows[i] = shuffled<(Lane & Size ? kLanes + Lane - Size : Lane)...>(upper, lower);
    rows[i + Size] = shuffled<(Lane & Size ? kLanes + Lane : Lane + Size)...>(upper, lower);
  }
  if constexpr (Size > 1) swap_blocks<Size / 2>(rows, lanes);
}

// Lane i is the total of vector i. This overwrites them.
template <int Size = kLanes / 2, size_t... Lane>
[[gnu::always_inline]] inline Floats totals(Floats* vectors, std::index_sequence<Lane...> lanes) {
#pragma GCC unroll 8
  for (int i = 0; i < Size; ++i) {
    const Floats upper = vectors[i], lower = vectors[i + Size];
    vectors[i] = shuffled<(Lane & Size ? kLanes + Lane - Size : Lane)...>(upper, lower) +
                 shuffled<(Lane & Size ? kLanes + Lane : Lane + Size)...>(upper, lower);
  }
  if constexpr (Size > 1) return totals<Size / 2>(vectors, lanes);
  return vectors[0];
}

inline Floats totals(Floats* vectors) {
  return totals(vectors, std::make_index_sequence<kLanes>());
}

// to[column][row] = from[row][column]. Each row of `to` gets `width` elements: zeros after `rows`.
template <typename T>
void transpose(const T* from, Index from_step, Index rows, Index columns, T* to, Index to_step,
               Index width) {
  const auto square = [=](Index row, Index column, Index height, Index length, Index room) {
    Floats vectors[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      vectors[i] = i < height ? load(from + (row + i) * from_step + column, length) : Floats{};
    }
    swap_blocks<kLanes / 2>(vectors, std::make_index_sequence<kLanes>());
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < length) store_exact(to + (column + i) * to_step + row, vectors[i], room);
    }
  };
  for (Index row = 0; row < width; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      square(row, column, rows - row, columns - column, width - row);
    }
  }
}

}  // namespace tilegrad
