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
                     Index chunks, float* sums, Index sums_step, bool adds,
                     Lookahead& ahead) const override {
    const auto chosen = left_step ? fitting<false>(rows) : fitting<true>(rows);
    chosen(left, left_step, right, chunks, sums, sums_step, adds, ahead);
  }

  template <bool IsPacked>
  static auto fitting(Index rows) {
    constexpr Index kThird = kVectorRows / 3;
    return rows > 2 * kThird ? tile<kVectorRows, IsPacked>
           : rows > kThird   ? tile<2 * kThird, IsPacked>
                             : tile<kThird, IsPacked>;
  }

  template <int Rows, bool IsPacked>
  static void tile(const float* left, Index left_step, const float* right, Index chunks, float* to,
                   Index step, bool adds, Lookahead& ahead) {
    const Index apart = IsPacked ? kLanes : left_step;
    Floats sums[Rows][2] = {};
    for (; chunks > 0; --chunks, left += IsPacked ? kVectorRows * kLanes : kLanes) {
      ahead.step();
#pragma GCC unroll 4
      for (int k = 0; k < kLanes; ++k, right += 2 * kLanes) {
        const Floats first = load(right), second = load(right + kLanes);
        if (kLanes == 16)
          __builtin_prefetch(right + 16 * kLanes), __builtin_prefetch(right + 17 * kLanes);
#pragma GCC unroll 12
        for (int row = 0; row < Rows; ++row) {
          sums[row][0] = accumulated(Format(), sums[row][0], left + row * apart + k, first);
          sums[row][1] = accumulated(Format(), sums[row][1], left + row * apart + k, second);
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < 2 * Rows; ++i) {
      float* place = to + i / 2 * step + i % 2 * kLanes;
      store(place, adds ? load(place) + sums[i / 2][i % 2] : sums[i / 2][i % 2]);
    }
  }
};

#if defined(__AMX_BF16__)
// Registers 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right one.
class InTiles final : public Packing<Pairs, 32> {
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

  void multiply_tile(const float* left, Index, const float* right, Index, Index chunks, float* sums,
                     Index sums_step, bool adds, Lookahead& ahead) const override {
    const Index bytes = sums_step * sizeof(float);
    float* lower = sums + 16 * sums_step;
    asm volatile("" ::: "memory");  // GCC's tile instructions do not say that they touch it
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
    for (; chunks > 0; --chunks, left += 512, right += 512) {
      _tile_loadd(4, left, 64);
      _tile_stream_loadd(6, right, 128);
      _tile_dpbf16ps(0, 4, 6);
      _tile_stream_loadd(7, right + 16, 128);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, left + 256, 64);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
      ahead.step();
    }
    _tile_stored(0, sums, bytes);
    _tile_stored(1, sums + 16, bytes);
    _tile_stored(2, lower, bytes);
    _tile_stored(3, lower + 16, bytes);
    asm volatile("" ::: "memory");
  }
};

constexpr InTiles kRounding;
#elif defined(__AVX512BF16__)
constexpr InVectors<Pairs> kRounding;
#else
constexpr InVectors<Singles<true>> kRounding;
#endif
constexpr InVectors<Singles<false>> kExact;

}  // namespace

const Multiplier& Multiplier::of(bool rounds) {
  return rounds ? static_cast<const Multiplier&>(kRounding) : kExact;
}

}  // namespace tilegrad
