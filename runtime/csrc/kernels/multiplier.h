// The matrix product on one thread, in the widest instructions that its precision has here.
#pragma once

#include "matrix.h"

namespace tilegrad {

// Of a product whose left operand is read as it lies.
struct PairTile {
  static constexpr Index kRows = 6, kColumns = 4 * kLanes;

  // Where one step in depth lies, in each of `rows` and in the right operand.
  struct Word {
    Index left, right;
  };

  // The words are taken `repeats` times, each time further on in both operands.
  struct Block {
    Index left;
    const float* right;
    Index repeats, left_step, right_step, columns;
    bool adds;
  };

  const float* rows[kRows];
  float* sums[kRows];
};

// Where sums go, with `bias`, in whole strips, added to each row.
struct Ending {
  Matrix to;
  const float* bias;
};

// One tile of rows, times some strips side by side.
struct TileRow {
  static constexpr Strided packed(const float* words) { return {words, 0, 0}; }

  template <typename T>
  struct Strips {
    T* data;
    Index row_step, apart;
  };

  Strided left;               // only the plain multiplier takes one that is not `packed`
  Strips<const float> right;  // or one whose rows are not a strip apart
  Strips<float> sums;         // with room for whole tiles
  Index rows, columns, depth;
  bool adds;
  const Ending* ending = nullptr;  // with one, what `sums` hold at the end is unknown
};

// Operands are packed as words, each a float or two bfloat16, and are filled up with zeros. A
// vector of words in depth is a chunk. A multiplier may split each number into several parts.
//   The left one is  [tile of rows][chunk][part][row][word].
//   The right one is [strip of columns][chunk][part][word][column].
// Sums are float32, and their order depends on the depth alone.
class Multiplier {
 public:
  static constexpr Index kStrip = kPanel;
  static constexpr Index kRowUnit = 96;  // every tile's rows and every vector's lanes divide it

  static const Multiplier& plain();
  static const Multiplier& rounding();  // takes its operands to bfloat16
  // As accurate as the plain one where its sums are finite, and faster for large matrices.
  static const Multiplier& splitting();

  // Calls `attempt(multiplier)`, which says whether its results are finite.
  template <typename Attempt>
  static void choose(bool rounds, bool is_large, const Attempt& attempt) {
    const Multiplier& first = rounds ? rounding() : is_large ? splitting() : plain();
    if (!attempt(first) && first.splits()) attempt(plain());
  }

  // A thread may multiply while one of these lives.
  class Turn {
   public:
    explicit Turn(const Multiplier& multiplier) : multiplier_(multiplier) { multiplier.start(); }
    ~Turn() { multiplier_.stop(); }

   private:
    const Multiplier& multiplier_;
  };

  bool splits() const { return parts > 1; }
  Index chunks(Index depth) const { return ceil_div(depth, chunk_depth); }
  Index words(Index depth) const { return chunks(depth) * parts * kLanes; }
  Index left_size(Index rows, Index depth) const {
    return round_up(rows, tile_rows) * words(depth);
  }
  Index right_size(Index depth, Index columns) const {
    return round_up(columns, kStrip) * words(depth);
  }

  virtual void pack_left(Matrix a, Index rows, Index depth, float* to) const = 0;
  virtual void pack_right(Matrix b, Index depth, Index columns, float* to) const = 0;

  // Takes a step of `ahead` for each part of each chunk of each strip.
  virtual void multiply(const TileRow&, Lookaheads& ahead) const = 0;

  // Only a multiplier that `takes_pairs` has this. It fetches half a line `ahead` for each word.
  virtual bool takes_pairs() const { return false; }
  virtual void multiply_pairs(const PairTile&, const std::vector<PairTile::Word>&,
                              const PairTile::Block&, const float* /* ahead */) const {}

  // Of sums that are a strip wide.
  virtual void store_tile(const float* sums, Index rows, Index columns, const Ending&) const = 0;

  const Index tile_rows, chunk_depth, parts;
  const float unit;  // what a sum of 1 stands for

 protected:
  constexpr Multiplier(Index rows, Index depth, Index part_count, float sums_unit)
      : tile_rows(rows), chunk_depth(depth), parts(part_count), unit(sums_unit) {}

  virtual void start() const {}
  virtual void stop() const {}
};

}  // namespace tilegrad
