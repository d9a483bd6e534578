// The gradient of a convolution's weight, image by image so that each stays in the cache.
//
// It is a sum of outer products: the output gradient is transposed so that a vector holds
// neighbouring filters, and each element of the staged input is broadcast from where it lies.

#include "convolution.h"
#include "transposing.h"

namespace tilegrad {
namespace {

constexpr int kTaps = 6;                      // rows of the register tile
constexpr int kMostVectors = kRegisters / 8;  // and its columns
constexpr Index kPlacesPerBlock = 256;        // keeps a block of the gradient in the first cache
constexpr Index kSmallWeight = 1 << 16;

// sums[tap][filter] += the sum over places of x[places[p] + taps[tap]] * g[p][filter]
template <int Vectors>
void accumulate(const float* x, const Index* taps, const Index* places, Index count, const float* g,
                float* sums) {
  Floats tile[kTaps][Vectors] = {};
  const float* rows[kTaps];
  for (int t = 0; t < kTaps; ++t) rows[t] = x + taps[t];
  for (Index p = 0; p < count; ++p, g += Vectors * kLanes) {
#pragma GCC unroll 8
    for (int t = 0; t < kTaps; ++t) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) tile[t][v] += rows[t][places[p]] * load(g + v * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < kTaps; ++t) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v, sums += kLanes) store(sums, load(sums) + tile[t][v]);
  }
}

}  // namespace

// Tasks own their sums, so the result doesn't depend on the number of threads.
void weight_gradient_directly(Call& call, const Convolution& p) {
  const Shape& places = p.plan.parts[0].sources;
  Shape offsets = p.plan.parts[0].offsets;
  const Index tap_count = offsets.size(), image_size = p.depth * p.plan.staged;
  offsets.resize(round_up(tap_count, kTaps), 0);
  const int vectors = p.filters <= kLanes ? 1 : p.filters <= 2 * kLanes ? 2 : kMostVectors;
  const auto add_tile = vectors == 1   ? accumulate<1>
                        : vectors == 2 ? accumulate<2>
                                       : accumulate<kMostVectors>;
  const Index width = vectors * kLanes, panels = ceil_div(p.filters, width), taps = offsets.size();
  // A small weight is shared out by images, and a large one by filters.
  const Index shares = panels * width * taps < kSmallWeight ? 1 : std::min(panels, kLeastTasks);
  const Index parts = std::clamp<Index>(ceil_div(kLeastTasks, p.groups * shares), 1, p.batch);
  const Index per_part = p.groups * panels * taps * width;
  const Scratch of_parts(parts * per_part);
  float* all_sums = of_parts.data();
  call.parallel(parts * p.groups * shares, [&](Index task) {
    const Index part = task / shares / p.groups, group = task / shares % p.groups,
                share = task % shares;
    const Index begin = share * panels / shares, end = (share + 1) * panels / shares;
    const Scratch of_image(image_size), of_block(kPlacesPerBlock * width);
    float *image = of_image.data(), *block = of_block.data();
    clear(image, image_size);
    float* sums = all_sums + part * per_part + group * panels * taps * width;
    std::fill(sums + begin * taps * width, sums + end * taps * width, 0.0f);
    for (Index n = part * p.batch / parts; n < (part + 1) * p.batch / parts; ++n) {
      const Index item = n * p.groups + group;
      for (Index c = 0; c < p.depth; ++c)
        p.plan.stage(p.x.floats() + (item * p.depth + c) * p.area, image + c * p.plan.staged);
      for (Index start = 0; start < p.plane; start += kPlacesPerBlock) {
        const Index count = std::min(kPlacesPerBlock, p.plane - start);
        for (Index panel = begin; panel < end; ++panel) {
          transpose(p.y.floats() + (item * p.filters + panel * width) * p.plane + start, p.plane,
                    std::min(width, p.filters - panel * width), count, block, width, width);
          for (Index tap = 0; tap < taps; tap += kTaps) {
            add_tile(image, &offsets[tap], &places[start], count, block,
                     sums + (panel * taps + tap) * width);
          }
        }
      }
    }
  });
  call.in_ranges(p.groups * panels, parts * taps * width, [&](Index begin, Index end) {
    for (Index panel = begin; panel < end; ++panel) {
      float* sums = all_sums + panel * taps * width;
      for (Index part = 1; part < parts; ++part) {
        for (Index i = 0; i < taps * width; ++i) sums[i] += sums[part * per_part + i];
      }
      const Index first = panel % panels * width;
      transpose(sums, width, tap_count, std::min(width, p.filters - first),
                p.w.floats() + (panel / panels * p.filters + first) * tap_count, tap_count,
                tap_count);
    }
  });
}

}  // namespace tilegrad
