// Finds the rows that a product can leave out. The gradient of a padded position is all zeros.
#pragma once

#include "matrix.h"

namespace tilegrad {

template <typename Test>
bool all_in_row(const Matrix& x, Index row, Index columns, const Test& test) {
  bool holds = true;
  x.from(row, 0).typed([&](const auto* from) {
    constexpr Index kRun = 128;
    for (Index start = 0; holds && start < columns; start += kRun) {
      int others = 0;
      for (Index i = start; i < std::min(columns, start + kRun); ++i)
        others |= !test(as_float(from[i]));
      holds = !others;
    }
  });
  return holds;
}

// The other rows of `x` and those of zeros, or nothing if there are too few of the latter. A row of
// zeros counts only if that of `factors` is finite, for a NaN must spread.
struct ZeroRows {
  ZeroRows() = default;
  ZeroRows(Call& call, Matrix x, Index rows, Index columns, Matrix factors = {}, Index width = 0) {
    const auto is_zero = [](float value) { return value == 0; };
    const auto is_finite = [](float value) { return value - value == 0; };
    const auto may_be = [&](Index row) { return all_in_row(x, row, 1, is_zero); };
    Index probe = 0;  // each misses the cache, while the other threads wait
    while (probe < rows && !may_be(probe)) probe += rows / kProbes | 1;
    if (probe >= rows) return;
    Shape likely;
    for (Index row = 0; row < rows; ++row) {
      if (may_be(row)) likely.push_back(row);
    }
    if (static_cast<Index>(likely.size()) * kRarest < rows) return;
    std::vector<char> is_spared(rows);
    call.in_ranges(likely.size(), columns + width, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        is_spared[likely[i]] = all_in_row(x, likely[i], columns, is_zero) &&
                               (!width || all_in_row(factors, likely[i], width, is_finite));
      }
    });
    for (Index row = 0; row < rows; ++row) (is_spared[row] ? zeros : others).push_back(row);
    if (static_cast<Index>(zeros.size()) * kRarest < rows) {
      zeros.clear(), others.clear();
    } else {  // one is computed, and stands for all
      others.push_back(zeros.back()), zeros.pop_back();
    }
  }

  static constexpr Index kRarest = 12, kProbes = 48;
  Shape zeros, others;
};

}  // namespace tilegrad
