// Products on one thread, of operands that are packed once and used several times.
#pragma once

#include "functions.h"
#include "multiplier.h"

namespace tilegrad {

// In the cache, plain floats do not repay packing, and are read where they lie.
struct PackedLeft {
  PackedLeft(const Multiplier& m, Matrix a, Index rows, Index its_depth)
      : is_in_place(&m == &Multiplier::plain()),
        matrix(a),
        words(is_in_place ? 0 : m.left_size(rows, its_depth)),
        depth(its_depth) {
    if (!is_in_place) m.pack_left(a, rows, depth, words.data());
  }

  bool is_in_place;
  Matrix matrix;
  Scratch words;
  Index depth;
};

struct PackedRight {
  PackedRight(const Multiplier& m, Matrix b, Index depth, Index columns)
      : is_in_place(&m == &Multiplier::plain() && Packed::can_stay(b.floats(), columns)),
        memory(is_in_place ? 0 : m.right_size(depth, columns)),
        panels(is_in_place ? Packed(b.floats()) : Packed(memory.data(), m.words(depth))) {
    if (!is_in_place) m.pack_right(b, depth, columns, memory.data());
  }

  // Of words that are packed already.
  PackedRight(const Multiplier& m, const float* words, Index depth)
      : memory(0), panels(words, m.words(depth)) {}

  bool is_in_place = false;
  Scratch memory;
  Packed panels;
};

// Rows of results in a multiplier's unit, with room for whole tiles.
struct Sums {
  static constexpr Index kStrip = Multiplier::kStrip;

  float* row(Index i) const { return data + i * step; }
  Sums from(Index i) const { return {m, row(i), step}; }
  Matrix matrix() const { return {data, Type::kFloat, step, 1}; }

  // Of `a`'s rows from `first` on. `b` may be deeper than `a`.
  void multiply(const PackedLeft& a, Index first, const PackedRight& b, Index rows, Index columns,
                bool adds = false) const {
    if (a.is_in_place) {
      return tilegrad::multiply(a.matrix.from(first, 0).floats(), b.panels, rows, columns, a.depth,
                                data, step, {adds ? data : nullptr, step, 1});
    }
    const auto left = [&](Index i) {
      return TileRow::packed(a.words.data() + (first + i) * m.words(a.depth));
    };
    Lookaheads none;
    by_tiles(left, b.panels, rows, columns, a.depth, adds, none);
  }

  // For the plain multiplier, of operands that have room for whole tiles and vectors.
  void multiply_in_place(Matrix a, Matrix b, Index rows, Index columns, Index depth, bool adds,
                         Lookaheads& ahead) const {
    const auto left = [&](Index i) { return a.floats().from(i, 0); };
    by_tiles(left, Packed(b.floats()), rows, columns, depth, adds, ahead);
  }

  // `left(i)` is the tile that starts at row i.
  template <typename Left>
  void by_tiles(const Left& left, const Packed& b, Index rows, Index columns, Index depth,
                bool adds, Lookaheads& ahead) const {
    const TileRow::Strips<const float> right{b.panel(0), b.step, b.panel(kStrip) - b.panel(0)};
    for (Index i = 0; i < rows; i += m.tile_rows) {
      const Index count = std::min(m.tile_rows, rows - i);
      m.multiply({left(i), right, {row(i), step, kStrip}, count, columns, depth, adds}, ahead);
    }
  }

  // Stores row i times `factor(i)`, and says whether all that is finite.
  template <typename Factor>
  bool write(Index rows, Index columns, Matrix to, const Factor& factor) const {
    Floats faults{};
    to.typed([&](auto* place) {
      for (Index i = 0; i < rows; ++i, place += to.row_step) {
        Floats own{};
        each_vector(columns, [&, scale = m.unit * factor(i), from = row(i)](Index j, Index left) {
          const Floats x = load(from + j, left) * scale;
          store(place + j, x, left), own += x * 0;
        });
        faults += own;
      }
    });
    return total(faults) == 0;
  }

  const Multiplier& m;
  float* data;
  Index step;
};

}  // namespace tilegrad
