// A product of pairs of bfloat16 whose left operand is read where it lies, in staged planes.
//
// Much of a small plane is padding: a quarter of what 3x3 windows cover at 5x5. So rows that meet
// it alike are put in one tile, which skips those words. That changes no finite sum.
#pragma once

#include <functional>
#include <map>

#include "multiplier.h"
#include "staging.h"
#include "transposing.h"

namespace tilegrad {

// The same `period` places in each of `count` planes.
struct Places {
  Index size() const { return period * count; }
  Index operator[](Index i) const { return i / period * apart + within[i % period]; }

  const Index* within;
  Index period, count, apart;
};

// The left operand's word [row][k] lies at `rows[row] + depth[k]`. The right one is
// [panel of filters][k][filter].
class Indirect {
 public:
  static constexpr Index kWidth = PairTile::kColumns, kLeastHeight = 8 * PairTile::kRows;

  Indirect(const Plan& plan, const float* left, Places rows, Places depth)
      : plan_(plan),
        left_(left),
        rows_(rows),
        depth_(depth),
        pieces_(std::max<Index>(ceil_div(depth.period, kBlock), 1)),
        repeats_(std::max<Index>(kBlock / std::max<Index>(depth.period, 1), 1)),
        blocks_(pieces_ * ceil_div(depth.count, repeats_)) {}

  // Calls `finish(slice, filter, filters, row, count, sums, step)` with [filter][row] of those.
  template <typename Finish>
  void run(Call& call, const float* right, Index panel_step, Index filters, Index slices,
           const Finish& finish) const {
    const Index columns = ceil_div(filters, kWidth) * slices;
    const Index height = band_height(ceil_div(8 * call.threads(), columns));
    const Index bands = ceil_div(rows_.size(), height), step = round_up(height, kLanes);
    const Band whole = band(height, height);
    const Band last = band(height, rows_.size() % height);
    const Index cost = height * kWidth * ceil_div(depth_.size(), slices);
    call.in_ranges(columns * bands, cost, [&](Index begin, Index end) {
      const Scratch sums((height + 1) * kWidth), by_filter(kLanes * step);
      for (Index task = begin; task < end; ++task) {
        const Index panel = task / bands / slices, slice = task / bands % slices;
        const Index row = task % bands * height, count = std::min(height, rows_.size() - row);
        const Index width = std::min(kWidth, filters - panel * kWidth);
        sum_up(count < height ? last : whole, row, right + panel * panel_step, width,
               slice * blocks_ / slices, (slice + 1) * blocks_ / slices, sums.data());
        for (Index i = 0; i < width; i += kLanes) {
          const Index lanes = std::min<Index>(kLanes, width - i);
          transpose(sums.data() + i, kWidth, count, lanes, by_filter.data(), step,
                    round_up(count, kLanes));
          finish(slice, panel * kWidth + i, lanes, row, count, by_filter.data(), step);
        }
      }
    });
  }

 private:
  static constexpr Index kRows = PairTile::kRows, kMostHeight = 400;
  static constexpr Index kBlock = 300;  // words in depth, whose filters stay in the second cache

  using Needs = std::string;                                // a flag for each word of a period
  using Pieces = std::vector<std::vector<PairTile::Word>>;  // those words, piece by piece

  // Some neighbouring rows, in tiles.
  struct Band {
    Shape order;
    std::map<Needs, Pieces> kinds;
    std::vector<const Pieces*> of_tile;
  };

  // Whole periods, if they are short and that leaves as many bands as are `wanted`.
  Index band_height(Index wanted) const {
    if (std::max(rows_.period, depth_.period) > kMostHeight || 2 * rows_.count < wanted)
      return kLeastHeight * std::clamp<Index>(rows_.size() / (2 * wanted * kLeastHeight), 1, 4);
    const Index most = std::min(kMostHeight / rows_.period, ceil_div(rows_.count, wanted));
    const Index unit = most >= kRows && rows_.period < kLeastHeight / 2 ? kRows : 1;
    return std::max(most / unit * unit, ceil_div(kLeastHeight, rows_.period)) * rows_.period;
  }

  // For each row of a period. Only bands of whole periods are alike, and so can skip.
  std::vector<Needs> find_needs(Index height) const {
    const Needs all(depth_.period, true);
    if (height % rows_.period || depth_.period > kMostHeight) return {all};
    std::vector<float> is_inside(plan_.staged + kLanes);
    plan_.stage(std::vector<float>(product(plan_.shape, 2) + kLanes, 1).data(), is_inside.data());
    std::vector<Needs> needs(rows_.period, all);
    for (Index row = 0; row < rows_.period; ++row) {
      for (Index k = 0; k < depth_.period; ++k)
        needs[row][k] = is_inside[rows_.within[row] + depth_.within[k]] != 0;
    }
    return needs;
  }

  Band band(Index height, Index count) const {
    if (!count) return {};
    const std::vector<Needs> needs = find_needs(height);
    std::map<Needs, Shape> alike;
    for (Index first = 0, period = needs.size(); first < period; ++first) {
      Shape& own = alike[needs[first]];
      for (Index row = first; row < count; row += period) own.push_back(row);
    }
    Band result;
    Shape rest;  // which fill no tile of their own kind
    for (auto& [_, own] : alike) {
      std::sort(own.begin(), own.end());
      const auto end = own.end() - own.size() % kRows;
      result.order.insert(result.order.end(), own.begin(), end);
      rest.insert(rest.end(), end, own.end());
    }
    result.order.insert(result.order.end(), rest.begin(), rest.end());
    for (Index first = 0; first < count; first += kRows) {
      Needs any(depth_.period, false);
      for (Index i = first; i < std::min(count, first + kRows); ++i) {
        const Needs& own = needs[result.order[i] % needs.size()];
        std::transform(own.begin(), own.end(), any.begin(), any.begin(), std::bit_or());
      }
      Pieces& words = result.kinds[any];
      if (words.empty()) words = listed(any);
      result.of_tile.push_back(&words);
    }
    return result;
  }

  Index piece_start(Index piece) const { return piece * depth_.period / pieces_; }

  Pieces listed(const Needs& needs) const {
    Pieces words(pieces_);
    for (Index piece = 0; piece < pieces_; ++piece) {
      for (Index k = piece_start(piece); k < piece_start(piece + 1); ++k) {
        if (needs[k]) words[piece].push_back({depth_.within[k], k * kWidth});
      }
    }
    return words;
  }

  // A short tile's other rows are summed into a spare one.
  void sum_up(const Band& band, Index first_row, const float* right, Index width, Index begin,
              Index end, float* sums) const {
    const Index count = band.order.size(), of_period = depth_.period * kWidth;
    std::vector<PairTile> tiles(band.of_tile.size());
    for (Index i = 0; i < round_up(count, kRows); ++i) {
      const Index row = band.order[std::min(i, count - 1)];
      tiles[i / kRows].rows[i % kRows] = left_ + rows_[first_row + row];
      tiles[i / kRows].sums[i % kRows] = sums + (i < count ? row : count) * kWidth;
    }
    if (begin == end) clear(sums, count * kWidth);
    for (Index number = begin; number < end; ++number) {
      const Index first = number / pieces_ * repeats_, piece = number % pieces_;
      const PairTile::Block block{first * depth_.apart,
                                  right + first * of_period,
                                  std::min(repeats_, depth_.count - first),
                                  depth_.apart,
                                  of_period,
                                  width,
                                  number > begin};
      const Index later = (block.repeats - 1) * of_period + piece_start(piece + 1) * kWidth;
      const float* next = number + 1 < blocks_ ? block.right + later : right;
      const Index each = ceil_div(kBlock, tiles.size()) * kWidth;
      for (size_t i = 0; i < tiles.size(); ++i)
        Multiplier::rounding().multiply_pairs(tiles[i], (*band.of_tile[i])[piece], block,
                                              next + i * each);
    }
  }

  const Plan& plan_;
  const float* left_;
  Places rows_, depth_;
  Index pieces_, repeats_, blocks_;  // a block is a piece of one period, or several whole ones
};

}  // namespace tilegrad
