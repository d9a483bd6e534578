// Depthwise convolution, with a vector of channels at each place, so that every load is aligned.

#include "convolution.h"
#include "interleaving.h"

namespace tilegrad {
namespace {

constexpr int kTile = 8;  // sums in registers

// A vector of channels of one image.
struct Slab {
  Index number, channel, channels, first_plane;
};

// Calls `action(slab, its staged input, room for a result's vectors)` for each.
template <typename Action>
void each_slab(Call& call, const Convolution& c, const Action& action) {
  Shape places(c.area, c.plan.staged);  // what no tap reads goes to a spare place
  for (const Run& run : c.plan.runs) {
    for (Index i = 0; i < run.count; ++i)
      places[run.from + i * c.plan.axes.back().stride] = run.to + i;
  }
  const Index slabs = ceil_div(c.groups, kLanes) * c.batch, size = (c.plan.staged + 1) * kLanes;
  call.in_ranges(slabs, c.plane * kLanes / 4, [&](Index begin, Index end) {
    const Scratch image(size), room(c.plane * kLanes);
    clear(image.data(), size);
    for (Index i = begin; i < end; ++i) {
      const Index channel = i / c.batch * kLanes;
      const Slab slab{i, channel, std::min<Index>(kLanes, c.groups - channel),
                      i % c.batch * c.groups + channel};
      Planes{c.x + slab.first_plane * c.area, slab.channels, c.area}.interleave(
          image.data(), c.rounds, places.data());
      action(slab, image.data(), room.data());
    }
  });
}

// For each i of a tile, the sum over j of image[firsts[i] + seconds[j]] * factors[j], in vectors.
// The last of `wanted` firsts stands for any after it.
[[gnu::always_inline]] inline void correlate(const float* image, const Index* firsts, Index wanted,
                                             const Index* seconds, const float* factors,
                                             Index count, Floats* sums) {
  const float* starts[kTile];
#pragma GCC unroll 8
  for (int i = 0; i < kTile; ++i)
    starts[i] = image + firsts[std::min<Index>(i, wanted - 1)] * kLanes, sums[i] = Floats{};
  for (Index j = 0; j < count; ++j) {
    const Floats factor = load(factors + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kTile; ++i) sums[i] += load(starts[i] + seconds[j] * kLanes) * factor;
  }
}

}  // namespace

void convolve_depthwise(Call& call, const Convolution& c) {
  Shape order(c.taps, c.taps);  // each part's weights lie together, and unused ones after all
  Index next = 0;
  for (const Part& part : c.plan.parts) {
    for (const Index tap : part.taps) order[tap] = next++;
  }
  each_slab(call, c, [&](Slab slab, const float* image, float* result) {
    const Scratch weights((c.taps + 1) * kLanes);
    Planes{c.w + slab.channel * c.taps, slab.channels, c.taps}.interleave(weights.data(), c.rounds,
                                                                          order.data());
    const Floats bias = c.bias.data ? c.bias.get(slab.channel, slab.channels) : Floats{};
    const float* own = weights.data();
    for (const Part& part : c.plan.parts) {
      for (Index first = 0, all = part.sources.size(); first < all; first += kTile) {
        Floats sums[kTile];
        correlate(image, &part.sources[first], all - first, part.offsets.data(), own,
                  part.taps.size(), sums);
#pragma GCC unroll 8
        for (int i = 0; i < kTile; ++i) {
          if (first + i < all) store(result + part.targets[first + i] * kLanes, sums[i] + bias);
        }
      }
      own += part.taps.size() * kLanes;
    }
    Planes{c.y + slab.first_plane * c.plane, slab.channels, c.plane}.separate(result);
  });
}

// Each slab has its own sums, so the result doesn't depend on the number of threads.
void weight_gradient_depthwise(Call& call, const Convolution& c) {
  constexpr Index kPlaces = 128;  // at a time, which stay in the first cache
  const Part& part = c.plan.parts[0];
  const Index size = round_up(c.taps, kTile) * kLanes, vectors = ceil_div(c.groups, kLanes);
  const Scratch of_slabs(vectors * c.batch * size);
  each_slab(call, c, [&](Slab slab, const float* image, float* gradient) {
    Planes{c.y + slab.first_plane * c.plane, slab.channels, c.plane}.interleave(gradient, c.rounds);
    float* own = of_slabs.data() + slab.number * size;
    clear(own, size);
    for (Index first = 0; first < c.plane; first += kPlaces) {
      for (Index tap = 0; tap < c.taps; tap += kTile) {
        Floats sums[kTile];
        correlate(image, &part.offsets[tap], c.taps - tap, &part.sources[first],
                  gradient + first * kLanes, std::min(kPlaces, c.plane - first), sums);
#pragma GCC unroll 8
        for (int i = 0; i < kTile; ++i)
          store(own + (tap + i) * kLanes, load(own + (tap + i) * kLanes) + sums[i]);
      }
    }
  });
  call.in_ranges(vectors, c.batch * size, [&](Index begin, Index end) {
    for (Index v = begin; v < end; ++v) {
      float* sums = of_slabs.data() + v * c.batch * size;
      for (Index n = 1; n < c.batch; ++n) {
        for (Index i = 0; i < size; ++i) sums[i] += sums[n * size + i];
      }
      Planes{c.w + v * kLanes * c.taps, c.groups - v * kLanes, c.taps}.separate(sums);
    }
  });
}

}  // namespace tilegrad
