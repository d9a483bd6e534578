#include "tiles.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tilegrad {

Usage account(const std::vector<Allocation>& allocations, std::int64_t tiles, std::int64_t steps) {
  using Numbers = std::vector<std::int64_t>;
  std::vector<std::vector<std::pair<const Allocation*, int>>> events(steps + 1);
  for (const Allocation& a : allocations) {
    if (a.start < 0 || a.start > a.stop || a.stop > steps || a.first_tile < 0 ||
        a.first_tile >= tiles || a.tiles < 0 || a.tiles > tiles)
      throw std::invalid_argument("An allocation lies outside the tiles or the steps.");
    events[a.start].emplace_back(&a, 1);
    events[a.stop].emplace_back(&a, -1);
  }

  Usage usage{Numbers(tiles), Numbers(tiles), Numbers(steps), Numbers(steps)};
  Numbers rise(tiles + 1);  // how much more each tile holds than the one before it
  for (std::int64_t step = 0; step < steps; ++step) {
    for (const auto& [a, sign] : events[step]) {
      const std::int64_t end = a->first_tile + a->tiles, bytes = sign * a->bytes;
      rise[a->first_tile] += bytes;
      rise[std::min(end, tiles)] -= bytes;
      if (end > tiles) rise[0] += bytes, rise[end - tiles] -= bytes;
    }
    std::int64_t held = 0, worst = 0, total = 0;
    for (std::int64_t tile = 0; tile < tiles; ++tile) {
      held += rise[tile];
      worst = std::max(worst, held);
      total += held;
      if (held > usage.tile_peak[tile]) {
        usage.tile_peak[tile] = held;
        usage.tile_peak_step[tile] = step;
      }
    }
    usage.step_worst[step] = worst;
    usage.step_total[step] = total;
  }
  return usage;
}

}  // namespace tilegrad
