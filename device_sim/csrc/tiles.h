// Adds up what every tile holds at every step of a program.
#pragma once

#include <cstdint>
#include <vector>

namespace tilegrad {

// `bytes` on each of `tiles` tiles from `first_tile` on, wrapping round, in steps [start, stop).
struct Allocation {
  std::int64_t start, stop, first_tile, tiles, bytes;
};

struct Usage {
  std::vector<std::int64_t> tile_peak, tile_peak_step;  // by tile
  std::vector<std::int64_t> step_worst, step_total;     // by step
};

Usage account(const std::vector<Allocation>& allocations, std::int64_t tiles, std::int64_t steps);

}  // namespace tilegrad
