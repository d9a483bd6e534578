// The right operand is packed a block at a time, which stays in the cache while the tiles of the
// left one pass by. Those are read in place, or packed when they are first needed. Each task packs
// its own operands, which is quicker than fetching them from another core's cache.

#include "multiplication.h"

#include <atomic>

#include "functions.h"
#include "multiplier.h"

namespace tilegrad {
namespace {

constexpr Index kStrip = Multiplier::kStrip, kRowUnit = Multiplier::kRowUnit;
constexpr Index kMostWords = 256, kMostRows = 8 * kRowUnit, kMostColumns = 192;  // of a block
constexpr Index kGathered = 128;       // rows of a strip, which then fit the first cache
constexpr Index kLeastWork = 1 << 18;  // multiplications, for a thread
constexpr Index kPackingCost = 48;     // of an element, in multiplications

// The size of the fewest equal parts of at most `most`, in whole units.
Index evenly(Index size, Index most, Index unit) {
  return round_up(ceil_div(size, ceil_div(size, most)), unit);
}

class Blocks : Multiplication {
 public:
  Blocks(const Multiplication& whole, const Multiplier& multiplier)
      : Multiplication(whole), m_(multiplier) {}

  // Says whether a multiplier that splits gave finite sums.
  bool run(Call& call) {
    const Index work = batch * rows * columns * depth;
    const Index threads = std::clamp<Index>(work / kLeastWork, 1, call.threads());
    // Tiles come in thirds. Rows that are whole pages apart would collide in the cache.
    is_in_place_ = &m_ == &Multiplier::plain() && a.is_plain() && a.matrix.column_step == 1 &&
                   !a.matrix.picks && depth % kLanes == 0 && depth % 1024 &&
                   rows % (m_.tile_rows / 3) == 0;
    const Index most_depth = kMostWords / kLanes * m_.chunk_depth;
    block_depth_ = evenly(std::max<Index>(depth, 1), most_depth, m_.chunk_depth);
    share_out(batch < 4 * threads ? threads / std::gcd(batch, threads) : 1);
    const Index across = ceil_div(columns, width_),
                count = batch * ceil_div(rows, block_rows_) * across;
    const Index length = ceil_div(count, threads > 1 ? 16 * threads : 1);
    const bool is_kept = width_ > block_columns_;
    call.parallel(ceil_div(count, length), [&](Index task) {
      const Scratch left(is_in_place_ ? 0
                         : is_kept    ? m_.left_size(block_rows_, depth)
                                      : m_.left_size(tiles_at_once(), block_depth_));
      for (Index i = task * length; i < std::min(count, (task + 1) * length); ++i) {
        const Index begin = i % across * width_, end = std::min(columns, begin + width_);
        for (Index column = begin; column < end; column += block_columns_) {
          multiply(band(i / across), {left.data(), column > begin, is_kept}, column,
                   std::min(end, column + block_columns_));
        }
      }
    });
    return is_finite_;
  }

 private:
  // Some rows of one product of the batch.
  struct Band {
    Index item, first, rows;
  };

  // A band's packed tiles. If they are needed only once, they all have one place.
  struct Left {
    float* words;
    bool is_packed, is_kept;
  };

  Band band(Index number) const {
    const Index each = ceil_div(rows, block_rows_), first = number % each * block_rows_;
    return {number / each, first, std::min(block_rows_, rows - first)};
  }

  // Cuts each product so that this many threads finish soonest. Enough rows are cut alone, for
  // neighbouring kernels share out rows too.
  void share_out(Index threads) {
    const Index strips = ceil_div(columns, kStrip), tiles = ceil_div(rows, m_.tile_rows);
    const Index most = rows >= 128 * threads ? 1 : std::min(threads, strips);
    for (Index across = 1, best = INT64_MAX; across <= most; ++across) {
      const Index down = round_up(ceil_div(rows, kMostRows), ceil_div(threads, across));
      const Index height = ceil_div(tiles, down) * m_.tile_rows,
                  width = ceil_div(strips, across) * kStrip;
      const Index turns = ceil_div(ceil_div(rows, height) * ceil_div(columns, width), threads);
      const Index cost = turns * (height * width + kPackingCost * (height + width));
      if (cost < best) best = cost, block_rows_ = height, width_ = width;
    }
    block_columns_ = evenly(width_, kMostColumns, kStrip);
  }

  Index depth_from(Index k) const { return std::min(block_depth_, depth - k); }
  Index tiles_at_once() const { return std::lcm<Index>(m_.tile_rows, kLanes); }  // in rows

  Index offset(Index row, Index k) const {
    return m_.left_size(block_rows_, k) + m_.left_size(row, depth_from(k));
  }

  void pack_left(Band band, Index row, Index k, float* to) const {
    const Index height = std::min(tiles_at_once(), band.rows - row), length = depth_from(k);
    if (!length) return;
    const Scratch room(a.room(height, length));
    m_.pack_left(a.item(band.item).block(band.first + row, k, height, length, room.data()), height,
                 length, to);
  }

  void pack_right(const Operand& own, Index k, Index begin, Index end, float* to) const {
    const Index length = depth_from(k);
    if (own.is_plain() && length)
      return m_.pack_right(own.matrix.from(k, begin), length, end - begin, to);
    const Scratch room(own.room(kGathered, kStrip));
    for (Index first = 0; first < length; first += kGathered) {
      for (Index column = begin; column < end; column += kStrip) {
        const Index height = std::min(kGathered, length - first),
                    width = std::min(kStrip, end - column);
        m_.pack_right(own.block(k + first, column, height, width, room.data()), height, width,
                      to + m_.right_size(length, column - begin) + m_.right_size(first, kStrip));
      }
    }
  }

  // The tiles that follow those at `row` and `k`.
  Lookahead next_tiles(Band band, Left left, Index row, Index k, Index steps) const {
    if ((row += tiles_at_once()) >= band.rows) row = 0, k += block_depth_;
    if (k >= depth) return {};
    const Index count = std::min(tiles_at_once(), band.rows - row);
    if (left.is_packed && !is_in_place_) {
      const Matrix words{left.words + offset(row, k), Type::kFloat, 0, 1};
      return {words, 1, m_.left_size(count, depth_from(k)), steps};
    }
    if (!a.is_plain()) return {};
    return {a.item(band.item).matrix.from(band.first + row, k).unpicked(), count, depth_from(k),
            steps};
  }

  // `end` is a multiple of a strip, or the last column.
  void multiply(Band band, Left left, Index begin, Index end) {
    const Multiplier::Turn turn(m_);
    const Index height = m_.tile_rows, tiles = ceil_div(band.rows, height), group = tiles_at_once();
    const Index strips = ceil_div(end - begin, kStrip);
    const bool is_deep = depth > block_depth_;  // then each tile keeps its sums between blocks
    const Scratch right(m_.right_size(block_depth_, end - begin));
    const Scratch sums(height * kStrip * (is_deep ? tiles * strips : 1));
    const Operand own = b.item(band.item);
    for (Index k = 0; k == 0 || k < depth; k += block_depth_) {
      const Index length = depth_from(k), chunks = m_.chunks(length), words = m_.words(length);
      const Index steps = std::max<Index>(strips * chunks * m_.parts, 1);  // for a tile of rows
      const bool is_last = k + length == depth;
      pack_right(own, k, begin, end, right.data());
      const Index next_k = is_last ? 0 : k + length, next = is_last ? end : begin;
      Lookaheads ahead;
      if (next < columns && length && own.is_plain()) {
        ahead.right = {own.matrix.from(next_k, next).unpicked(), depth_from(next_k),
                       std::min(end - begin, columns - next), tiles * steps};
      }
      const Index step = is_in_place_ ? a.matrix.row_step : 0;
      float *tile = sums.data(), *at = nullptr;
      for (Index row = 0; row < band.rows; row += height, at += height * (step ? step : words)) {
        if (row % group == 0) {
          at = step ? static_cast<float*>(a.item(band.item).matrix.from(band.first + row, k).data)
                    : left.words + (left.is_kept ? offset(row, k) : 0);
          if (!left.is_packed && !step) pack_left(band, row, k, at);
          ahead.left = next_tiles(band, left, row, k, group / height * steps);
        }
        const Index count = std::min(height, band.rows - row);
        if (is_last && result.is_plain() && row + height < band.rows) {
          ahead.result = {
              result.item(band.item).matrix.from(band.first + row + height, begin).unpicked(),
              std::min(height, band.rows - row - height), end - begin, steps};
        }
        for (Index column = begin; column < end; column += kStrip) {
          m_.multiply_tile(at, step, right.data() + (column - begin) * words, count, end - column,
                           chunks, tile, kStrip, k > 0, ahead);
          if (is_last) finish(tile, band.item, band.first + row, count, column);
          if (is_deep) tile += height * kStrip;
        }
      }
    }
  }

  void finish(float* sums, Index item, Index first, Index count, Index column) {
    const Matrix added = bias.item(item).matrix;
    for (Index row = 0; added.data && !added.column_step && row < count; ++row) {
      const float shift = Numbers{added.data, added.type}.get(first + row, 1)[0] / m_.unit;
      for (Index i = 0; i < kStrip; ++i) sums[row * kStrip + i] += shift;
    }
    if (m_.splits() && !all_finite(sums, count * kStrip)) is_finite_ = false;
    const Index width = std::min(kStrip, columns - column);
    if (!result.is_plain()) {
      return result.item(item).scatter(first, column, count, width,
                                       [=, unit = m_.unit](Index i, Index j, Index lanes) {
                                         return load(sums + i * kStrip + j, lanes) * unit;
                                       });
    }
    const Matrix to = result.item(item).matrix.from(first, column);
    const Index rest = std::max<Index>(width - kLanes, 0);
    Floats shifts[2] = {};
    if (added.data && added.column_step) {
      added.from(0, column).typed(
          [&](auto* x) { shifts[0] = load(x, width), shifts[1] = load(x + width - rest, rest); });
    }
    for (Index row = 0, run; row < count; row += run) {  // of rows that are neighbours
      const Index* picks = to.from(row, 0).picks;
      for (run = picks ? 1 : count; row + run < count && picks[run] == picks[0] + run;) ++run;
      m_.store_tile(sums + row * kStrip, shifts[0], shifts[1], run, width,
                    to.from(row, 0).unpicked());
    }
  }

  const Multiplier& m_;
  bool is_in_place_;  // whether the left operand is read as it lies
  Index block_rows_, block_columns_, block_depth_;
  Index width_;  // of a task
  std::atomic<bool> is_finite_ = true;
};

}  // namespace

void Multiplication::run(Call& call) const {
  const bool is_large = std::min({rows, columns, depth}) >= 24;
  Multiplier::choose(rounds, is_large,
                     [&](const Multiplier& m) { return Blocks(*this, m).run(call); });
}

}  // namespace tilegrad
