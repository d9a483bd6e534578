// The counter-based generator. It gives the same bits as the expansion in operators/random.py.
#pragma once

#include "kernel.h"
#include "simd.h"

namespace tilegrad {

class Generator {
 public:
  Generator() = default;

  Generator(const Tensor& state, uint32_t stream) {
    const uint64_t seed = state.as<Index>(2)[0], step = state.as<Index>(2)[1];
    offset_ = mix<uint32_t>(mix<uint32_t>(mix<uint32_t>(seed) + step) + stream) + 1;
    salt_ = mix<uint32_t>(mix<uint32_t>(mix<uint32_t>((seed >> 32) + stream + 1) + step) +
                          (step >> 32));
  }

  // The numbers of the elements from `position` on.
  Floats uniform(Index position) const {
    const Words counters = Words(lane_numbers()) + static_cast<uint32_t>(position + offset_);
    return __builtin_convertvector(Ints(mix(mix(counters) ^ salt_) >> 8), Floats) * 0x1p-24f;
  }

  // What dropout multiplies those elements by.
  Floats dropout(Index position, float rate) const {
    return uniform(position) >= rate ? splat(1 / (1 - rate)) : splat(0);
  }

 private:
  template <typename T>
  static T mix(T x) {
    x = (x ^ (x >> 16)) * 0x21F0AAADu;
    x = (x ^ (x >> 15)) * 0x735A2D97u;
    return x ^ (x >> 15);
  }

  uint32_t offset_ = 0, salt_ = 0;
};

}  // namespace tilegrad
