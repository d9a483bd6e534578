// The innermost loops of the matrix product. Only this file is built for bfloat16 instructions.

#include "packing.h"

namespace tilegrad {
namespace {

constexpr Index kVectorRows = kRegisters * 3 / 8;  // each has two vectors of sums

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
  void multiply_tile(const float* left, Index left_step, const float* right, Index rows,
                     Index columns, Index depth, float* sums, Index sums_step, bool adds,
                     Lookaheads& ahead, const Ending* ending) const override {
    const auto chosen = left_step ? fitting<false>(rows, columns) : fitting<true>(rows, columns);
    const bool is_whole = rows >= kVectorRows && columns >= Multiplier::kStrip;
    chosen(left, left_step, right, ceil_div(depth, Format::kPerWord), sums, sums_step, adds, ahead,
           is_whole ? ending : nullptr);
    if (ending && !is_whole) this->store_tile(sums, std::min(rows, kVectorRows), columns, *ending);
  }

  bool takes_pairs() const override { return Format::kPerWord == 2; }

  void multiply_pairs(const PairTile& tile, float* sums, bool adds) const override {
    if constexpr (Format::kPerWord == 2) {
      constexpr decltype(&in_place<1>) kWays[] = {in_place<1>, in_place<2>, in_place<3>,
                                                  in_place<4>};
      kWays[(tile.columns - 1) / kLanes](tile, sums, adds);
    }
  }

  template <int Vectors>
  static void in_place(const PairTile& given, float* to, bool adds) {
    const PairTile tile = given;
    Floats sums[PairTile::kRows][Vectors] = {};
    const float *right = tile.right, *ahead = tile.ahead;
#pragma GCC unroll 2
    for (Index k = 0; k < tile.depth; ++k, right += PairTile::kColumns, ahead += kLanes / 2) {
      __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 6
      for (int row = 0; row < PairTile::kRows; ++row) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = accumulated(Format(), sums[row][v], tile.rows[row] + tile.offsets[k],
                                     load(right + v * kLanes));
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < PairTile::kRows * Vectors; ++i) {
      float* place = to + i / Vectors * PairTile::kColumns + i % Vectors * kLanes;
      store(place, sums[i / Vectors][i % Vectors] + (adds ? load(place) : Floats{}));
    }
  }

  template <bool IsPacked>
  static auto fitting(Index rows, Index columns) {
    return columns > kLanes ? fitting<IsPacked, true>(rows) : fitting<IsPacked, false>(rows);
  }

  template <bool IsPacked, bool IsWide>
  static auto fitting(Index rows) {
    constexpr Index kThird = kVectorRows / 3;
    return rows > 2 * kThird ? tile<kVectorRows, IsPacked, IsWide>
           : rows > kThird   ? tile<2 * kThird, IsPacked, IsWide>
                             : tile<kThird, IsPacked, IsWide>;
  }

  template <int Rows, bool IsPacked, bool IsWide>
  static void tile(const float* left, Index left_step, const float* right, Index words, float* to,
                   Index step, bool adds, Lookaheads& ahead, const Ending* ending) {
    const Index apart = IsPacked ? kLanes : left_step;
    Floats sums[Rows][2] = {};
    const auto add = [&](Index k) __attribute__((always_inline)) {
      const Floats first = load(right), second = load(right + kLanes);
      if (kLanes == 16)
        __builtin_prefetch(right + 16 * kLanes), __builtin_prefetch(right + 17 * kLanes);
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        sums[row][0] = accumulated(Format(), sums[row][0], left + row * apart + k, first);
        if (IsWide)
          sums[row][1] = accumulated(Format(), sums[row][1], left + row * apart + k, second);
      }
      right += 2 * kLanes;
    };
    for (; words >= kLanes; words -= kLanes, left += IsPacked ? kVectorRows * kLanes : kLanes) {
      ahead.step();
#pragma GCC unroll 4
      for (int k = 0; k < kLanes; ++k) add(k);
    }
    if (words) ahead.step();
#pragma GCC unroll 1
    for (Index k = 0; k < words; ++k) add(k);
    const auto place = [=](int i) { return to + i / 2 * step + i % 2 * kLanes; };
    if (adds) {
#pragma GCC unroll 24
      for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] += load(place(i));
    }
    if (Rows == kVectorRows && IsWide && ending) {
      const Floats first = load(ending->bias), second = load(ending->bias + kLanes);
      const auto end = [&, row_step =
                               ending->to.row_step](auto* result) __attribute__((always_inline)) {
#pragma GCC unroll 12
        for (int row = 0; row < Rows; ++row, result += row_step)
          Format::put(result, sums[row][0] + first, sums[row][1] + second, 2 * kLanes);
      };
      return ending->to.type == Type::kFloat ? end(static_cast<float*>(ending->to.data))
                                             : end(static_cast<BFloat16*>(ending->to.data));
    }
#pragma GCC unroll 24
    for (int i = 0; i < 2 * Rows; ++i) store(place(i), sums[i / 2][i % 2]);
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

  void multiply_tile(const float* left, Index, const float* right, Index rows, Index columns,
                     Index depth, float* sums, Index sums_step, bool adds, Lookaheads& ahead,
                     const Ending* ending) const override {
    sum_up(left, right, rows, columns, this->chunks(depth), sums, sums_step, adds, ahead);
    if (ending) this->store_tile(sums, std::min<Index>(rows, 32), columns, *ending);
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
