// Between planes, and a vector of channels at each place.
#pragma once

#include "bfloat16.h"
#include "transposing.h"

namespace tilegrad {

// The first `length` elements of up to a vector of planes that lie `step` apart.
struct Planes {
  // Puts the elements i at vector `places[i]`, or at vector i.
  void interleave(float* to, bool rounds = false, const Index* places = nullptr) const {
    const Planes own = *this;  // which no store can change
    for (Index at = 0; at < own.length; at += kLanes) {
      Floats vectors[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        vectors[i] = i < own.count ? own.numbers.get(i * own.step + at, own.length - at) : Floats{};
        if (rounds && !own.numbers.is_narrow()) vectors[i] = rounded(vectors[i]);
      }
      swap_blocks<kLanes / 2>(vectors, std::make_index_sequence<kLanes>());
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (at + i < own.length)
          store(to + (places ? places[at + i] : at + i) * kLanes, vectors[i]);
      }
    }
  }

  void separate(const float* from) const {
    const Planes own = *this;
    for (Index at = 0; at < own.length; at += kLanes) {
      Floats vectors[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        vectors[i] = load(from + std::min(at + i, own.length - 1) * kLanes);
      swap_blocks<kLanes / 2>(vectors, std::make_index_sequence<kLanes>());
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < own.count) own.numbers.put(i * own.step + at, vectors[i], own.length - at);
      }
    }
  }

  Numbers numbers;
  Index count, step, length = step;
};

}  // namespace tilegrad
