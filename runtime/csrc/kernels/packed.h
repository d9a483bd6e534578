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
  PackedRight(const Multiplier& m, Matrix b, Index its_depth, Index columns)
      : is_in_place(&m == &Multiplier::plain() && Packed::can_stay(b.floats(), columns)),
        matrix(b),
        memory(is_in_place ? 0 : m.right_size(its_depth, columns)),
        words(memory.data()),
        depth(its_depth) {
    if (!is_in_place) m.pack_right(b, depth, columns, memory.data());
  }

  // Of words that are packed already.
  PackedRight(const float* packed, Index its_depth) : memory(0), words(packed), depth(its_depth) {}

  bool is_in_place = false;
  Matrix matrix{};
  Scratch memory;
  const float* words;
  Index depth;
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
    const Index left = m.words(a.depth), right = m.words(b.depth);
    if (a.is_in_place) {
      return tilegrad::multiply(a.matrix.from(first, 0).floats(),
                                b.is_in_place ? Packed(b.matrix.floats()) : Packed(b.words, right),
                                rows, columns, a.depth, data, step,
                                {adds ? data : nullptr, step, 1});
    }
    Lookaheads none;
    for (Index i = 0; i < rows; i += m.tile_rows) {
      m.multiply({TileRow::packed(a.words.data() + (first + i) * left),
                  {b.words, kStrip, kStrip * right},
                  {row(i), step, kStrip},
                  std::min(m.tile_rows, rows - i),
                  columns,
                  a.depth,
                  adds},
                 none);
    }
  }

  // For the plain multiplier, of operands that have room for whole tiles and vectors.
  void multiply_in_place(Matrix a, Matrix b, Index rows, Index columns, Index depth, bool adds,
                         Lookaheads& ahead) const {
    for (Index i = 0; i < rows; i += m.tile_rows) {
      m.multiply({a.floats().from(i, 0),
                  {b.floats().data, b.row_step, kStrip},
                  {row(i), step, kStrip},
                  std::min(m.tile_rows, rows - i),
                  columns,
                  depth,
                  adds},
                 ahead);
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
