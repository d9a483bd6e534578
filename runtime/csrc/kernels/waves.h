// Runs the cells of some grids side by side, each after the one above it and the one to its left.
#pragma once

#include <atomic>
#include <thread>

#include "kernel.h"

namespace tilegrad {

// Calls `task(grid, row, column)`. Cells are claimed diagonal by diagonal, so one waits only for
// cells that are running, and seldom at all.
template <typename Task>
void in_waves(Call& call, Index grids, Index rows, Index columns, const Task& task) {
  std::vector<std::pair<Index, Index>> cells;
  for (Index diagonal = 0; diagonal < rows + columns - 1; ++diagonal) {
    for (Index row = std::max<Index>(0, diagonal - columns + 1); row <= diagonal && row < rows;
         ++row)
      cells.push_back({row, diagonal - row});
  }
  std::vector<std::atomic<Index>> done(grids * rows);  // cells of each row
  std::atomic<Index> claimed = 0;
  std::atomic<bool> has_failed = false;
  call.parallel(grids * cells.size(), [&](Index) {
    const Index number = claimed++, grid = number % grids;
    const auto [row, column] = cells[number / grids];
    std::atomic<Index>* own = &done[grid * rows + row];
    while (!has_failed && (*own < column || (row && own[-1] <= column))) std::this_thread::yield();
    if (has_failed) return;
    try {
      task(grid, row, column);
    } catch (...) {
      has_failed = true;
      throw;
    }
    ++*own;
  });
}

}  // namespace tilegrad
