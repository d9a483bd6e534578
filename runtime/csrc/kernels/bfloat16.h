// Vectors of floats that are stored as bfloat16, the upper half of each.
#pragma once

#include "kernel.h"
#include "simd.h"

namespace tilegrad {

using Halves = uint16_t __attribute__((vector_size(sizeof(Floats) / 2)));

// To the nearest bfloat16, and to the even one at a tie.
inline Floats rounded(Floats x) {
  const Words bits = Words(x), nearest = bits + 0x7FFF + (bits >> 16 & 1);
  return Floats((x == x ? nearest : bits | 0x400000) & 0xFFFF0000);
}

inline Floats load(const BFloat16* from, Index count = kLanes) {
#if defined(__AVX512F__)
  const __m256i halves = _mm256_maskz_loadu_epi16(count < kLanes ? (1u << count) - 1 : ~0u, from);
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(~0, halves)) << 16);
#else
  Halves halves{};
  count < kLanes ? std::copy_n(from, count, reinterpret_cast<BFloat16*>(&halves))
                 : std::memcpy(&halves, from, sizeof halves);
  return Floats(__builtin_convertvector(halves, Words) << 16);
#endif
}

// Of a vector that the type holds exactly.
inline void store_exact(float* to, Floats vector, Index count) { store(to, vector, count); }

inline void store_exact(BFloat16* to, Floats vector, Index count) {
  const Halves halves = __builtin_convertvector(Words(vector) >> 16, Halves);
#if defined(__AVX512F__)
  _mm256_mask_storeu_epi16(to, count < kLanes ? (1u << count) - 1 : ~0u, __m256i(halves));
#else
  count < kLanes ? std::memcpy(to, &halves, count * sizeof *to)
                 : std::memcpy(to, &halves, sizeof halves);
#endif
}

inline void store(BFloat16* to, Floats vector, Index count = kLanes) {
  store_exact(to, rounded(vector), count);
}

inline float as_float(float x) { return x; }

inline float as_float(BFloat16 x) {
  const uint32_t bits = static_cast<uint32_t>(x) << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof wide);
  return wide;
}

// An array of float32 or of bfloat16, for kernels that take either.
struct Numbers {
  static Numbers of(const Tensor& tensor, Index count) {
    if (tensor.type == Type::kBFloat16) return {tensor.as<BFloat16>(count), Type::kBFloat16};
    return {tensor.as<float>(count), Type::kFloat};
  }

  static Numbers output(Call& call, size_t position, const Shape& shape, bool narrow) {
    return {call.output<void>(position, shape), narrow ? Type::kBFloat16 : Type::kFloat};
  }

  bool is_narrow() const { return type == Type::kBFloat16; }
  Index width() const { return is_narrow() ? sizeof(BFloat16) : sizeof(float); }
  Numbers operator+(Index count) const {
    return {static_cast<char*>(data) + count * width(), type};
  }

  Floats get(Index at, Index count = kLanes) const {
    return is_narrow() ? load(static_cast<BFloat16*>(data) + at, count)
                       : load(static_cast<float*>(data) + at, count);
  }

  Floats get(Index at, Index count, float rest) const {
    if (count >= kLanes) return get(at);
    return lane_numbers() < static_cast<int32_t>(count) ? get(at, count) : splat(rest);
  }

  void put(Index at, Floats vector, Index count = kLanes) const {
    is_narrow() ? store(static_cast<BFloat16*>(data) + at, vector, count)
                : store(static_cast<float*>(data) + at, vector, count);
  }

  [[gnu::always_inline]] void prefetch(Index at) const {
    tilegrad::prefetch(static_cast<char*>(data), at * width());
  }

  float* floats() const {
    require(!is_narrow(), "an operand has the wrong type");
    return static_cast<float*>(data);
  }

  // Calls `action` with a pointer of the right type.
  template <typename Action>
  void typed(const Action& action) const {
    is_narrow() ? action(static_cast<BFloat16*>(data)) : action(static_cast<float*>(data));
  }

  void* data = nullptr;
  Type type = Type::kFloat;
};

template <typename From, typename To>
void convert(const From* from, Index count, To* to) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) store(to + i, load(from + i, count - i), count - i);
}

}  // namespace tilegrad
