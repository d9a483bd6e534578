// Depthwise convolution, with a vector of channels at each place, so that every load is aligned.

#include "convolution.h"
#include "interleaving.h"

namespace tilegrad {
namespace {

constexpr int kTile = 8;                           // sums in registers
constexpr Index kLongestRun = kRegisters * 3 / 8;  // of places, while a row of taps slides by

// A vector of channels of one image.
struct Slab {
  // Puts its elements i at vector `places[i]`, or at vector i.
  void read(Numbers all, Index plane, float* to, const Index* places = nullptr) const {
    if (!c.channels_last) return planes(all, plane).interleave(to, c.rounds, places);
    const bool rounds = c.rounds && !all.is_narrow();
    pixels(all, plane).typed([=, step = c.groups, count = channels](const auto* from) {
      for (Index i = 0; i < plane; ++i, from += step) {
        const Floats x = load(from, count);
        store(to + (places ? places[i] : i) * kLanes, rounds ? rounded(x) : x);
      }
    });
  }

  void write(const float* from, Numbers all, Index plane) const {
    if (!c.channels_last) return planes(all, plane).separate(from);
    pixels(all, plane).typed([=, step = c.groups, count = channels](auto* to) {
      for (Index i = 0; i < plane; ++i, to += step) store(to, load(from + i * kLanes), count);
    });
  }

  Planes planes(Numbers all, Index plane) const {
    return {all + (item * c.groups + channel) * plane, channels, plane};
  }

  Numbers pixels(Numbers all, Index plane) const {
    return all + (item * plane * c.groups + channel);
  }

  const Convolution& c;
  Index item, channel, channels;
};

// Calls `action(slab, its staged input, room for a result's vectors)` for each.
template <typename Action>
void each_slab(Call& call, const Convolution& c, const Action& action) {
  Shape places(c.area, c.plan.staged);  // what no tap reads goes to a spare place
  for (const Run& run : c.plan.runs) {
    for (Index i = 0; i < run.count; ++i)
      places[run.from + i * c.plan.axes.back().stride] = run.to + i;
  }
  const Index vectors = ceil_div(c.groups, kLanes), size = (c.plan.staged + 1) * kLanes;
  call.in_ranges(vectors * c.batch, c.plane * c.taps, [&](Index begin, Index end) {
    const Scratch image(size), room(c.plane * kLanes);
    clear(image.data(), size);
    for (Index i = begin; i < end; ++i) {
      const Index first = i % vectors * kLanes;
      const Slab slab{c, i / vectors, first, std::min<Index>(kLanes, c.groups - first)};
      slab.read(c.x, c.area, image.data(), places.data());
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

// The same for firsts that are neighbours, and seconds that come in rows of neighbours, which are
// `step` apart in their list. A vector of the image then serves several sums. They are added to
// `added`, or to `to` itself.
struct Sliding {
  const float *image, *factors;
  const Index* seconds;
  Index rows, step;
  const Floats* added;
  float* to;
};

template <int Sums, int Row>
void slide(const Sliding& given) {
  const Sliding s = given;
  Floats sums[Sums] = {};
  for (Index first = 0; first < s.rows * s.step; first += s.step) {
    const float* image = s.image + s.seconds[first] * kLanes;
    Floats factors[Row];
#pragma GCC unroll 12
    for (int j = 0; j < Row; ++j) factors[j] = load(s.factors + (first + j) * kLanes);
#pragma GCC unroll 24
    for (int at = 0; at < Sums + Row - 1; ++at) {
      const Floats x = load(image + at * kLanes);
#pragma GCC unroll 12
      for (int j = 0; j < Row; ++j) {
        if (at >= j && at - j < Sums) sums[at - j] += x * factors[j];
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < Sums; ++i)
    store(s.to + i * kLanes, sums[i] + (s.added ? *s.added : load(s.to + i * kLanes)));
}

using Slider = void (*)(const Sliding&);

// For rows of 3, 5 or 7 taps, and a run of places. The taps have the sums in a weight's gradient.
template <bool OfTaps, int Taps, int Places>
constexpr Slider kSlider = OfTaps ? slide<Taps, Places> : slide<Places, Taps>;

template <bool OfTaps, size_t... N>
Slider slider(Index taps, Index places, std::index_sequence<N...>) {
  static constexpr Slider kAll[] = {kSlider<OfTaps, N % 3 * 2 + 3, N / 3 + 1>...};
  return kAll[(places - 1) * 3 + (taps - 3) / 2];
}

// Calls `action(slider, first place)` for the runs that make up a row of places.
template <bool OfTaps, typename Action>
void each_run(Index taps, Index width, const Action& action) {
  const Index most = ceil_div(width, ceil_div(width, kLongestRun));
  for (Index first = 0; first < width; first += most) {
    const Index count = std::min(most, width - first);
    action(slider<OfTaps>(taps, count, std::make_index_sequence<3 * kLongestRun>()), first);
  }
}

// How many taps lie side by side, if the part can slide, and otherwise 0.
Index taps_in_a_row(const Convolution& c) {
  const Axis& axis = c.plan.axes.back();
  if (c.plan.parts.size() > 1 || axis.stride > 1 || axis.parts[0].step > 1) return 0;
  const Shape& firsts = axis.parts[0].firsts;
  const Index count = firsts.size();
  const bool is_usual = count == 3 || count == 5 || count == 7;
  return is_usual && std::abs(firsts[1] - firsts[0]) == 1 ? count : 0;
}

void convolve_part(const Part& part, const float* image, const float* weights, Floats bias,
                   float* result) {
  for (Index first = 0, all = part.sources.size(); first < all; first += kTile) {
    Floats sums[kTile];
    correlate(image, &part.sources[first], all - first, part.offsets.data(), weights,
              part.taps.size(), sums);
#pragma GCC unroll 8
    for (int i = 0; i < kTile; ++i) {
      if (first + i < all) store(result + part.targets[first + i] * kLanes, sums[i] + bias);
    }
  }
}

constexpr Index kPlaces = 128;  // of a weight's gradient at a time, which stay in the first cache

// These two add a slab's share to the taps' gradients.
void add_by_sliding(const Convolution& c, Index row, const float* image, const float* gradient,
                    float* of_taps) {
  const Part& part = c.plan.parts[0];
  const Index band = round_up(kPlaces, part.width);
  for (Index start = 0; start < c.plane; start += band) {
    const Index rows = std::min(band, c.plane - start) / part.width;
    each_run<true>(row, part.width, [&](Slider run, Index first) {
      for (Index tap = 0; tap < c.taps; tap += row) {
        run({image + part.offsets[tap] * kLanes, gradient + (start + first) * kLanes,
             &part.sources[start + first], rows, part.width, nullptr, of_taps + tap * kLanes});
      }
    });
  }
}

void add_by_tiles(const Convolution& c, const float* image, const float* gradient, float* of_taps) {
  const Part& part = c.plan.parts[0];
  for (Index first = 0; first < c.plane; first += kPlaces) {
    for (Index tap = 0; tap < c.taps; tap += kTile) {
      Floats sums[kTile];
      correlate(image, &part.offsets[tap], c.taps - tap, &part.sources[first],
                gradient + first * kLanes, std::min(kPlaces, c.plane - first), sums);
#pragma GCC unroll 8
      for (int i = 0; i < kTile; ++i)
        store(of_taps + (tap + i) * kLanes, load(of_taps + (tap + i) * kLanes) + sums[i]);
    }
  }
}

}  // namespace

void convolve_depthwise(Call& call, const Convolution& c) {
  const Index row = taps_in_a_row(c), size = (c.taps + 1) * kLanes;
  Shape order(c.taps, c.taps);  // each part's weights lie together, and unused ones after all
  Index next = 0;
  for (const Part& part : c.plan.parts) {
    for (const Index tap : part.taps) order[tap] = next++;
  }
  Shape offsets = c.plan.parts[0].offsets;
  if (row && c.transposed) {  // they slide from left to right
    std::reverse(offsets.begin(), offsets.end());
    for (Index& place : order) place = place < next ? next - 1 - place : place;
  }
  const Scratch weights(ceil_div(c.groups, kLanes) * size);
  call.in_ranges(ceil_div(c.groups, kLanes), size, [&](Index begin, Index end) {
    for (Index v = begin; v < end; ++v) {
      Planes{c.w + v * kLanes * c.taps, c.groups - v * kLanes, c.taps}.interleave(
          weights.data() + v * size, c.rounds, order.data());
    }
  });
  each_slab(call, c, [&](Slab slab, const float* image, float* result) {
    const Floats bias = c.bias.data ? c.bias.get(slab.channel, slab.channels) : Floats{};
    const float* own = weights.data() + slab.channel / kLanes * size;
    if (row) {
      const Part& part = c.plan.parts[0];
      each_run<false>(row, part.width, [&](Slider run, Index first) {
        for (Index at = first; at < c.plane; at += part.width) {
          run({image + part.sources[at] * kLanes, own, offsets.data(), next / row, row, &bias,
               result + at * kLanes});
        }
      });
    } else {
      for (const Part& part : c.plan.parts)
        convolve_part(part, image, own, bias, result), own += part.taps.size() * kLanes;
    }
    slab.write(result, c.y, c.plane);
  });
}

// Each slab has its own sums, so the result doesn't depend on the number of threads.
void weight_gradient_depthwise(Call& call, const Convolution& c) {
  const Index size = round_up(c.taps, kTile) * kLanes, vectors = ceil_div(c.groups, kLanes);
  const Index row = taps_in_a_row(c);
  const Scratch of_slabs(vectors * c.batch * size);
  each_slab(call, c, [&](Slab slab, const float* image, float* gradient) {
    slab.read(c.y, c.plane, gradient);
    float* own = of_slabs.data() + (slab.channel / kLanes * c.batch + slab.item) * size;
    clear(own, size);
    row ? add_by_sliding(c, row, image, gradient, own) : add_by_tiles(c, image, gradient, own);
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
