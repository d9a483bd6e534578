// Moves elements of any width between memory and chosen lanes of a vector.
#pragma once

#include "kernel.h"
#include "simd.h"

namespace tilegrad {

template <typename T>
constexpr Index kPerVector = sizeof(Floats) / sizeof(T);

// Some lanes that are neighbours.
template <typename T>
class LaneRange {
 public:
  LaneRange() = default;
  LaneRange(Index first, Index count)
      : first_(first), count_(count), mask_(((uint64_t{1} << count) - 1) << first) {}

  // They take the elements at `from`, and the other lanes stay. Those must be zero.
  Floats loaded(Floats vector, const T* from) const {
    [[maybe_unused]] const auto lane_zero =
        reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(from) - first_ * sizeof(T));
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_mask_loadu_ps(vector, mask_, lane_zero);
    return Floats(_mm512_mask_loadu_epi16(__m512i(vector), mask_, lane_zero));
#else
#if defined(__AVX2__)
    if constexpr (sizeof(T) == 4) {
      const Ints wanted = lane_numbers() >= first_ && lane_numbers() < first_ + count_;
      const Floats own =
          _mm256_maskload_ps(reinterpret_cast<const float*>(lane_zero), __m256i(wanted));
      return Floats(Ints(vector) | Ints(own));
    }
#endif
    if (count_ == kPerVector<T>) {
      std::memcpy(&vector, from, sizeof vector);
    } else {
      std::memcpy(reinterpret_cast<char*>(&vector) + first_ * sizeof(T), from, count_ * sizeof(T));
    }
    return vector;
#endif
  }

 private:
  int32_t first_, count_;
  uint32_t mask_;
};

// Rows are short, so a call of memcpy would cost more than the copy.
template <typename T>
void copy_row(const T* from, Index count, T* to) {
  constexpr Index kWhole = kPerVector<T>;
  for (Index i = 0; count >= kWhole && i < count; i += kWhole) {
    const Index at = std::min(i, count - kWhole);
    std::memcpy(to + at, from + at, sizeof(Floats));
  }
  if (count >= kWhole || count <= 0) return;
#if defined(__AVX512F__)
  const uint64_t bytes = (uint64_t{1} << count * sizeof(T)) - 1;
  _mm512_mask_storeu_epi8(to, bytes, _mm512_maskz_loadu_epi8(bytes, from));
#else
  for (Index i = 0; i < kWhole; ++i) {
    if (i < count) to[i] = from[i];
  }
#endif
}

}  // namespace tilegrad
