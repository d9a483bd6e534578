// The innermost loops of the matrix product. Only this file is built for bfloat16 instructions.

#include "packing.h"

namespace tilegrad {
namespace {

constexpr Index kStrip = Multiplier::kStrip;
constexpr Index kVectorRows = kRegisters * 3 / 8;  // each has two vectors of sums
constexpr Index kEarly = 8;                        // words of depth, by which a prefetch leads

enum class Lying { kPacked, kByRows, kByColumns };

template <bool Rounds>
Floats accumulated(Singles<Rounds>, Floats sums, const float* a, Floats b) {
  return sums + *a * b;
}

#if defined(__AVX512BF16__)
[[maybe_unused]] Floats accumulated(Pairs, Floats sums, const float* a, Floats b) {
  return _mm512_dpbf16_ps(sums, __m512bh(_mm512_set1_ps(*a)), __m512bh(b));
}
#endif

template <typename Format>
class InVectors final : public Packing<Format, kVectorRows> {
  void multiply(const TileRow& x, Lookaheads& ahead) const override {
    !x.left.row_step          ? all_strips<Lying::kPacked>(x, ahead)
    : x.left.column_step == 1 ? all_strips<Lying::kByRows>(x, ahead)
                              : all_strips<Lying::kByColumns>(x, ahead);
  }

  // Half a tile's rows by two strips takes fewer loads, which counts on a shared core.
  template <Lying Left>
  void all_strips(const TileRow& x, Lookaheads& ahead) const {
    const bool is_tall = x.rows == kVectorRows;
    Index strip = 0, rest = x.columns;
    if constexpr (kLanes == 16 && Left == Lying::kByRows) {
      for (; is_tall && rest >= 2 * kStrip; strip += 2, rest -= 2 * kStrip) {
        for (const Index row : {Index{0}, kVectorRows / 2})
          tile<Left, kVectorRows / 2, 4>(x, row, strip, x.ending, ahead);
      }
    }
    for (; rest > 0; ++strip, rest -= kStrip) {
      const Ending* ending = is_tall && rest >= kStrip ? x.ending : nullptr;
      (rest > kLanes ? fitting<Left, 2>(x.rows) : fitting<Left, 1>(x.rows))(x, 0, strip, ending,
                                                                            ahead);
      if (x.ending && !ending) this->end(x, strip);
    }
  }

  bool takes_pairs() const override { return Format::kPerWord == 2; }

  void multiply_pairs(const PairTile& tile, const std::vector<PairTile::Word>& words,
                      const PairTile::Block& block, const float* ahead) const override {
    if constexpr (Format::kPerWord == 2) {
      constexpr decltype(&in_place<1>) kWays[] = {in_place<1>, in_place<2>, in_place<3>,
                                                  in_place<4>};
      kWays[(block.columns - 1) / kLanes](tile, words, block, ahead);
    }
  }

  template <int Vectors>
  static void in_place(const PairTile& tile, const std::vector<PairTile::Word>& words,
                       const PairTile::Block& block, const float* ahead) {
    Floats sums[PairTile::kRows][Vectors] = {};
    const float* right = block.right;
    Index left = block.left;
    for (Index i = 0; i < block.repeats; ++i, left += block.left_step, right += block.right_step) {
      for (const PairTile::Word& word : words) {
        __builtin_prefetch(ahead += kLanes / 2, 0, 2);
        Index at = left + word.left;
        asm("" : "+r"(at));  // or each row would get a register of its own for `left`
#pragma GCC unroll 6
        for (int row = 0; row < PairTile::kRows; ++row) {
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; ++v) {
            sums[row][v] = accumulated(Format(), sums[row][v], tile.rows[row] + at,
                                       load(right + word.right + v * kLanes));
          }
        }
      }
    }
    const bool adds = block.adds;
#pragma GCC unroll 24
    for (int i = 0; i < PairTile::kRows * Vectors; ++i) {
      float* place = tile.sums[i / Vectors] + i % Vectors * kLanes;
      store(place, sums[i / Vectors][i % Vectors] + (adds ? load(place) : Floats{}));
    }
  }

  template <Lying Left, int Vectors>
  static auto fitting(Index rows) {
    constexpr Index kThird = kVectorRows / 3;
    return rows > 2 * kThird ? tile<Left, kVectorRows, Vectors>
           : rows > kThird   ? tile<Left, 2 * kThird, Vectors>
                             : tile<Left, kThird, Vectors>;
  }

  // Only whole strips may have an `ending`.
  template <Lying Left, int Rows, int Vectors>
  [[gnu::noinline]] static void tile(const TileRow& x, Index first, Index strip,
                                     const Ending* ending, Lookaheads& ahead) {
    const Index apart = Left == Lying::kPacked   ? kLanes
                        : Left == Lying::kByRows ? x.left.row_step
                                                 : 1;
    const Index deeper = Left == Lying::kByColumns ? x.left.column_step : 1;
    const Index right_step = x.right.row_step, right_apart = x.right.apart;
    const float *left = x.left.data + first * apart, *right = x.right.data + strip * right_apart;
    Floats sums[Rows][Vectors] = {};
    const auto add = [&](Index k) __attribute__((always_inline)) {
      const float *later = right + kEarly * right_step, *column = left + k * deeper;
      if (kLanes == 16 && Vectors < 4)
        __builtin_prefetch(later), __builtin_prefetch(later + kLanes);
      if (Left == Lying::kByColumns) __builtin_prefetch(column + kEarly * deeper + Rows - 1);
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int row = i / Vectors, v = i % Vectors;
        sums[row][v] = accumulated(Format(), sums[row][v], column + row * apart,
                                   load(right + v / 2 * right_apart + v % 2 * kLanes));
      }
      right += right_step;
    };
    Index words = ceil_div(x.depth, Format::kPerWord);
    for (; words >= kLanes; words -= kLanes) {
      ahead.step();
#pragma GCC unroll 4
      for (int k = 0; k < kLanes; ++k) add(k);
      left += kLanes * (Left == Lying::kPacked ? kVectorRows : deeper);
    }
    if (words) ahead.step();
#pragma GCC unroll 1
    for (Index k = 0; k < words; ++k) add(k);
    const auto place = [=, to = x.sums.data, step = x.sums.row_step, next = x.sums.apart](int i) {
      return to + (first + i / Vectors) * step + (strip + i % Vectors / 2) * next +
             i % Vectors % 2 * kLanes;
    };
    if (x.adds) {
#pragma GCC unroll 24
      for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] += load(place(i));
    }
    if constexpr (Rows * Vectors == 2 * kVectorRows) {
      const auto end = [&](auto* result) __attribute__((always_inline)) {
        const Index step = ending->to.row_step;
        Floats bias[Vectors];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v)
          bias[v] = load(ending->bias + strip * kStrip + v * kLanes);
        result += first * step + strip * kStrip;
#pragma GCC unroll 12
        for (int i = 0; i < Rows * Vectors; i += 2) {
          const int row = i / Vectors, v = i % Vectors;
          Format::put(result + row * step + v * kLanes, sums[row][v] + bias[v],
                      sums[row][v + 1] + bias[v + 1], kStrip);
        }
      };
      if (ending && ending->to.type == Type::kFloat)
        return end(static_cast<float*>(ending->to.data));
      if (ending) return end(static_cast<BFloat16*>(ending->to.data));
    }
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) store(place(i), sums[i / Vectors][i % Vectors]);
  }
};

#if defined(__AMX_BF16__)
// Registers 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right one. This adds
// their products, with new operands on one side or on both.
template <bool IsTall, bool IsWide>
[[gnu::always_inline]] inline void add_products(const float* left, const float* right,
                                                bool loads_left, bool loads_right) {
  if (loads_left) _tile_loadd(4, left, 64);
  if (loads_right) _tile_stream_loadd(6, right, 128);
  _tile_dpbf16ps(0, 4, 6);
  if (IsTall && !loads_left) _tile_dpbf16ps(2, 5, 6);
  if (IsWide && loads_right) _tile_stream_loadd(7, right + 16, 128);
  if (IsWide) _tile_dpbf16ps(1, 4, 7);
  if (IsTall && loads_left) _tile_loadd(5, left + 256, 64);
  if (IsTall && loads_left) _tile_dpbf16ps(2, 5, 6);
  if (IsTall && IsWide) _tile_dpbf16ps(3, 5, 7);
}

template <typename Format>
class InTiles final : public Packing<Format, 32> {
  static constexpr Index kPart = 32 * kLanes, kChunk = Format::kParts * kPart;  // in words

  void start() const override {
    struct alignas(64) Layout {
      uint8_t palette[16];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static const Layout kLayout{
        {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("ldtilecfg %0" ::"m"(kLayout));
  }

  void stop() const override { _tile_release(); }

  void multiply(const TileRow& x, Lookaheads& ahead) const override {
    for (Index strip = 0, rest = x.columns; rest > 0; ++strip, rest -= kStrip) {
      sum_up(x.left.data, x.right.data + strip * x.right.apart, x.rows, rest, this->chunks(x.depth),
             x.sums.data + strip * x.sums.apart, x.sums.row_step, x.adds, ahead);
      if (x.ending) this->end(x, strip);
    }
  }

  static void sum_up(const float* left, const float* right, Index rows, Index columns, Index chunks,
                     float* sums, Index sums_step, bool adds, Lookaheads& ahead) {
    const auto tile = rows > 16      ? columns > 16 ? quarters<true, true> : quarters<true, false>
                      : columns > 16 ? quarters<false, true>
                                     : quarters<false, false>;
    if (Format::kParts == 1 || !adds)
      return tile(left, right, chunks, sums, sums_step, adds, ahead);
    alignas(Floats) float own[kPart * 2];  // a long sum is more accurate in blocks
    tile(left, right, chunks, own, 32, false, ahead);
#pragma GCC unroll 8
    for (Index i = 0; i < 64; ++i) {
      float* place = sums + i / 2 * sums_step + i % 2 * kLanes;
      store(place, load(place) + load(own + i * kLanes));
    }
  }

  template <bool IsTall, bool IsWide>
  static void quarters(const float* left, const float* right, Index chunks, float* sums,
                       Index sums_step, bool adds, Lookaheads& ahead) {
    const Index bytes = sums_step * sizeof(float);
    float* lower = sums + 16 * sums_step;
    asm volatile("" ::"r"(sums)
                 : "memory");  // GCC's tile instructions do not say that they touch it
    if (adds) {
      _tile_loadd(0, sums, bytes);
      _tile_loadd(1, sums + 16, bytes);
      _tile_loadd(2, lower, bytes);
      _tile_loadd(3, lower + 16, bytes);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (; chunks > 0; --chunks, left += kChunk, right += kChunk) {
      constexpr auto add = add_products<IsTall, IsWide>;
      if constexpr (Format::kParts == 1) {
        add(left, right, true, true), ahead.step();
      } else {  // the three products that are left out are below float32's rounding
        add(left, right + 2 * kPart, true, true), add(left, right + kPart, false, true);
        ahead.step();
        add(left + kPart, right, true, false), add(left, right, false, true);
        ahead.step();
        add(left + 2 * kPart, right, true, false), add(left, right, true, false);
        ahead.step();
      }
    }
    _tile_stored(0, sums, bytes);
    _tile_stored(1, sums + 16, bytes);
    _tile_stored(2, lower, bytes);
    _tile_stored(3, lower + 16, bytes);
    asm volatile("" ::: "memory");
  }
};
#endif

constexpr InVectors<Singles<false>> kPlain;
#if defined(__AMX_BF16__)
constexpr InTiles<Pairs> kRounding;
constexpr InTiles<Thirds> kSplitting;
#elif defined(__AVX512BF16__)
constexpr InVectors<Pairs> kRounding;
constexpr const auto& kSplitting = kPlain;
#else
constexpr InVectors<Singles<true>> kRounding;
constexpr const auto& kSplitting = kPlain;
#endif

}  // namespace

const Multiplier& Multiplier::plain() { return kPlain; }
const Multiplier& Multiplier::rounding() { return kRounding; }
const Multiplier& Multiplier::splitting() { return kSplitting; }

}  // namespace tilegrad
