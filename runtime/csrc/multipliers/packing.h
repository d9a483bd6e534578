// Packs a product's operands, of either type and either way round, as multiplier.h describes.
#pragma once

#include "kernels/multiplier.h"
#include "kernels/transposing.h"

namespace tilegrad {

// A format reads a vector of words `along` the depth, or `across` it at one word's depth.
// It also puts a strip's row of results in its place.
template <bool Rounds>
struct Singles {
  static constexpr Index kPerWord = 1, kParts = 1;
  static constexpr float kScale = 1;

  template <typename T>
  static Floats along(const T* from, Index count) {
    return Rounds && std::is_same_v<T, float> ? rounded(load(from, count)) : load(from, count);
  }

  template <typename T>
  static Floats across(const T* from, Index, Index, Index count) {
    return along(from, count);
  }

  template <typename T>
  static void put(T* to, Floats first, Floats second, Index count) {
    store(to, first, count);
    if (count > kLanes) store(to + kLanes, second, count - kLanes);
  }
};

#if defined(__AVX512BF16__)
struct Pairs {
  static constexpr Index kPerWord = 2, kParts = 1;
  static constexpr float kScale = 1;

  static Floats along(const BFloat16* from, Index count) {
    return Floats(_mm512_maskz_loadu_epi16(mask(count), from));
  }

  static Floats along(const float* from, Index count) {
    const Floats later = count > kLanes ? load(from + kLanes, count - kLanes) : Floats{};
    return Floats(_mm512_cvtne2ps_pbh(later, load(from, count)));
  }

  static Floats across(const BFloat16* from, Index step, Index depth, Index count) {
    const Floats later = depth > 1 ? load(from + step, count) : Floats{};
    return Floats(Words(load(from, count)) >> 16 | Words(later));
  }

  static Floats across(const float* from, Index step, Index depth, Index count) {
    const Floats later = depth > 1 ? load(from + step, count) : Floats{};
    const Ints in_turns = lane_numbers() * 0x10001 + (kLanes << 16);
    const __m512i both = __m512i(_mm512_cvtne2ps_pbh(later, load(from, count)));
    return Floats(_mm512_permutexvar_epi16(__m512i(in_turns), both));
  }

  static void put(BFloat16* to, Floats first, Floats second, Index count) {
    _mm512_mask_storeu_epi16(to, mask(count), __m512i(_mm512_cvtne2ps_pbh(second, first)));
  }

  static void put(float* to, Floats first, Floats second, Index count) {
    Singles<false>::put(to, first, second, count);
  }

  static __mmask32 mask(Index count) { return count < 32 ? (1u << count) - 1 : ~0u; }
};

// A float32 as the exact sum of three bfloat16, from the largest to the smallest. It is scaled up
// first, so that no part is denormal. From 2^88 on, its parts are not finite.
struct Thirds : Singles<false> {
  static constexpr Index kPerWord = 2, kParts = 3;
  static constexpr float kScale = 0x1p24f;

  static std::array<Words, kParts> split(Floats x) {
    const Floats high = _mm512_fnmadd_ps(x, splat(kScale * 65536), x * (kScale * 65537));
    const Floats rest = _mm512_fmsub_ps(x, splat(kScale), high);
    const Words middle = Words(rest) & 0xFFFF0000;
    return {Words(high), middle, Words(rest - Floats(middle))};
  }
};
#endif

template <typename Format, Index TileRows>
class Packing : public Multiplier {
 public:
  constexpr Packing() : Multiplier(TileRows, kChunk, kParts, kUnit) {}

  void pack_left(Matrix a, Index rows, Index depth, float* to) const final {
    pack<true>(a, rows, depth, to);
  }

  void pack_right(Matrix b, Index depth, Index columns, float* to) const final {
    pack<false>(b.transposed(), columns, depth, to);
  }

  void store_tile(const float* sums, Index rows, Index columns, const Ending& ending) const final {
    const Floats first = load(ending.bias), second = load(ending.bias + kLanes);
    const Matrix result = ending.to;
    result.typed([=](auto* to) {
      const auto all_rows = [=](Index width) __attribute__((always_inline)) {
        for (Index i = 0; i < rows; ++i) {
          const float* row = sums + i * kStrip;
          Format::put(to + i * result.row_step, load(row) * kUnit + first,
                      load(row + kLanes) * kUnit + second, width);
        }
      };
      columns >= kStrip ? all_rows(kStrip) : all_rows(columns);
    });
  }

 protected:
  void end(const TileRow& x, Index strip) const {
    const Index column = strip * kStrip;
    store_tile(x.sums.data + strip * x.sums.apart, x.rows, x.columns - column,
               {x.ending->to.from(0, column), x.ending->bias + column});
  }

 private:
  static constexpr Index kChunk = kLanes * Format::kPerWord, kParts = Format::kParts;
  static constexpr float kUnit = 1 / (Format::kScale * Format::kScale);

  // A line is a row of the left operand, or a column of the right one.
  template <bool IsLeft>
  static void pack(Matrix by_lines, Index lines, Index depth, float* to) {
    const auto pack_from = [&](const auto* from) {
      by_lines.column_step == 1
          ? in_squares<IsLeft, true>(from, by_lines.row_step, by_lines.picks, lines, depth, to)
          : in_squares<IsLeft, false>(from, by_lines.column_step, by_lines.picks, lines, depth, to);
    };
    if constexpr (kParts == 1) {
      by_lines.typed(pack_from);
    } else {
      pack_from(by_lines.floats().data);
    }
  }

  template <bool IsLeft, bool IsAlong, typename T>
  static void in_squares(const T* from, Index step, const Index* picks, Index lines, Index depth,
                         float* to) {
    using Reader = std::conditional_t<kParts == 1, Format, Singles<false>>;
    constexpr Index kGroup = IsLeft ? TileRows : kStrip;
    const Index chunks = ceil_div(depth, kChunk), room = round_up(lines, kGroup);
    const auto place = [=](Index i) { return (picks ? picks[i] : i) * step; };
    const auto read = [=](Floats* words, Index line, Index k, Index height,
                          Index length) __attribute__((always_inline)) {
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        const Index deeper = i * Reader::kPerWord;
        words[i] = Floats{};
        if (IsAlong && i < height && length > 0)
          words[i] = Reader::along(from + place(line + i) + k, length);
        if (!IsAlong && height > 0 && deeper < length) {
          const Index at = place(k + deeper),
                      next = deeper + 1 < length ? place(k + deeper + 1) : at;
          words[i] = Reader::across(from + at + line, next - at, length - deeper, height);
        }
      }
      if (IsAlong != IsLeft) swap_blocks<kLanes / 2>(words, std::make_index_sequence<kLanes>());
    };
    const auto square = [=](Index line, Index chunk, Index height,
                            Index length) __attribute__((always_inline)) {
      Floats words[kLanes], later[kLanes];  // split numbers pair up with those a vector deeper
      read(words, line, chunk * kChunk, height, length);
      if (kParts > 1) read(later, line, chunk * kChunk + kLanes, height, length - kLanes);
      Index within = line % kGroup, at = ((line - within) * chunks + chunk * kGroup) * kParts;
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        if (kGroup % kLanes && line + i >= room) continue;
        float* target = to + at * kLanes + (IsLeft ? within * kLanes : i * kStrip + within);
        if constexpr (kParts == 1) {
          store(target, words[i]);
        } else {
          const auto low = Format::split(words[i]), high = Format::split(later[i]);
#pragma GCC unroll 3
          for (Index part = 0; part < kParts; ++part)
            store(target + part * kGroup * kLanes, Floats(low[part] >> 16 | high[part]));
        }
        if (IsLeft && ++within == kGroup && kGroup % kLanes) within = 0, at += kGroup * chunks;
      }
    };
    const Index groups = ceil_div(room, kLanes);
    for (Index outer = 0; outer < (IsAlong ? groups : chunks); ++outer) {
      for (Index inner = 0; inner < (IsAlong ? chunks : groups); ++inner) {
        const Index line = (IsAlong ? outer : inner) * kLanes, chunk = IsAlong ? inner : outer;
        const Index height = lines - line, length = depth - chunk * kChunk;
        height >= kLanes&& length >= kChunk ? square(line, chunk, kLanes, kChunk)
                                            : square(line, chunk, height, length);
      }
    }
  }
};

}  // namespace tilegrad
