// Winograd's 3x3 convolution, and its weight's gradient, as 16 matrix products.

#include <atomic>

#include "packed.h"
#include "winograd.h"

namespace tilegrad {
namespace {

using namespace winograd;

// As [point][strip of filters], packed.
void pack_weights(Call& call, const Convolution& c, const Multiplier& m, float* to) {
  const Index strips = ceil_div(c.filters, kStrip), layers = m.chunks(c.depth);
  call.in_ranges(strips * layers, kPoints * kStrip * m.chunk_depth, [&](Index begin, Index end) {
    const Index apart = m.chunk_depth * kStrip + kLanes;
    const Scratch points(kPoints * apart);
    for (Index task = begin; task < end; ++task) {
      const Weights w{c, task / layers * kStrip, task % layers * m.chunk_depth, m.chunk_depth};
      w.transform(points.data(), apart);
      for (Index point = 0; point < kPoints; ++point) {
        m.pack_right({points.data() + point * apart, Type::kFloat, kStrip, 1}, w.depth(), w.width(),
                     to + m.right_size(c.depth, point * strips * kStrip + w.filter) +
                         m.right_size(w.k, kStrip));
      }
    }
  });
}

// With more filters than tiles, it is the inputs that are stored transformed. A task takes a strip
// of filters, and transforms their weights within the cache.
bool by_filters(Call& call, const Convolution& c, const Tiling& t) {
  constexpr Index kDepth = 128, kApart = kDepth * kStrip + kLanes;
  const Multiplier& m = Multiplier::plain();
  const Index strips = ceil_div(c.filters, kStrip), room = t.tiles() + m.tile_rows;
  const Points of_inputs(room, kDepth), of_sums(room, kStrip);
  const Scratch inputs(ceil_div(c.depth, kDepth) * of_inputs.size());
  const auto from_channel = [&](Index k) {
    return inputs.data() + k / kDepth * of_inputs.size() + k % kDepth;
  };
  call.parallel(ceil_div(c.depth, kStrip), [&](Index i) {
    const Index k = i * kStrip, count = std::min(kStrip, c.depth - k);
    t.part(0, 1).read<4>(of_input, t.x, k, count, of_inputs, from_channel(k));
  });
  const Index parts = std::clamp<Index>(call.threads() / strips, 1, t.all);
  std::atomic<bool> is_finite = true;
  call.parallel(parts * strips, [&](Index task) {
    const Band band = t.part(task / strips, parts);
    const Scratch weights(kPoints * kApart), sums(of_sums.size());
    Weights w{c, task % strips * kStrip, 0, kDepth};
    for (; w.k < c.depth; w.k += kDepth) {
      w.transform(weights.data(), kApart);
      Lookaheads ahead;
      ahead.right =
          w.next().ahead(kPoints * ceil_div(band.tiles(), m.tile_rows) * m.chunks(w.depth()));
      for (Index point = 0; point < kPoints; ++point) {
        Sums{m, sums.data() + point * of_sums.apart, of_sums.step}.multiply_in_place(
            of_inputs.matrix(from_channel(w.k), point).from(band.begin * t.across, 0),
            {weights.data() + point * kApart, Type::kFloat, kStrip, 1}, band.tiles(), w.width(),
            w.depth(), w.k > 0, ahead);
      }
    }
    if (!band.write(sums.data(), of_sums, m.unit, c.bias, t.y, w.filter, w.width()))
      is_finite = false;
  });
  return is_finite;
}

bool is_plain_3x3(const Convolution& c) {
  const auto is_plain = [](const Axis& axis) {
    const Shape& firsts = axis.parts[0].firsts;
    return axis.stride == 1 && axis.parts[0].step == 1 && axis.kernel == 3 &&
           std::abs(firsts[2] - firsts[0]) == 2;
  };
  const auto& axes = c.plan.axes;
  return !c.rounds && c.groups == 1 && axes.size() == 2 && is_plain(axes[0]) && is_plain(axes[1]) &&
         std::min(c.depth, c.filters) >= 32;
}

bool suits_bands(const Convolution& c) {
  const Index tiles = Tiling(c).tiles(), least = std::min(c.depth, c.filters);
  // Where products are fast, large weights cost more to transform than that saves.
  if (Multiplier::splitting().splits() && least > 128) return false;
  return tiles >= std::max<Index>(128, least / 2) && 3 * tiles <= c.batch * c.plane;
}

bool suits_filters(const Convolution& c) {
  constexpr Index kOfWeights = 24;  // their transform takes as long as so many tiles
  const Index tiles = Tiling(c).tiles();
  return !Multiplier::splitting().splits() && tiles < c.filters &&
         kPoints * (tiles + kOfWeights) <= c.taps * c.batch * c.plane;
}

}  // namespace

bool convolve_by_winograd(Call& call, const Convolution& c) {
  if (!is_plain_3x3(c)) return false;
  if (suits_filters(c)) return by_filters(call, c, Tiling(c));
  if (!suits_bands(c)) return false;
  const bool is_wide = std::min(c.depth, c.filters) >= 64;
  const Multiplier& m = is_wide ? Multiplier::splitting() : Multiplier::plain();
  const Tiling t(c);
  const Index each = m.right_size(c.depth, c.filters);
  const Scratch weights(kPoints * each);
  pack_weights(call, c, m, weights.data());
  const Points points(round_up(t.length * t.across, m.tile_rows), std::max(c.depth, c.filters));
  std::atomic<bool> is_finite = true;
  call.parallel(t.bands, [&](Index i) {
    const Multiplier::Turn turn(m);
    const Band band = t.band(i);
    const Scratch memory(points.apart + points.size());
    float *sums = memory.data(),
          *inputs = sums + points.apart;  // each sum takes a spent input's place
    band.read<4>(of_input, t.x, 0, c.depth, points, inputs);
    for (Index point = 0; point < kPoints; ++point) {
      Sums{m, sums + point * points.apart, points.step}.multiply(
          {m, points.matrix(inputs, point), band.tiles(), c.depth}, 0,
          {m, weights.data() + point * each, c.depth}, band.tiles(), c.filters);
    }
    if (!band.write(sums, points, m.unit, c.bias, t.y, 0, c.filters)) is_finite = false;
  });
  return is_finite;
}

// A task owns the sums of some channels and filters over some bands, so the result doesn't depend
// on the number of threads.
bool weight_gradient_by_winograd(Call& call, const Convolution& c) {
  if (!is_plain_3x3(c) || !suits_bands(c)) return false;
  constexpr Index kSide = 64;
  const Multiplier& m = Multiplier::plain();
  const Tiling t(c);
  const Index across = ceil_div(c.filters, kSide), squares = ceil_div(c.depth, kSide) * across;
  const Index parts = std::clamp<Index>(t.bands / 4, 1, ceil_div(64, squares)),
              size = c.filters * c.depth * 9;
  const Points points(t.length * t.across, kSide), square(kSide, kSide);
  const Scratch of_parts((parts - 1) * size);
  std::atomic<bool> is_finite = true;
  call.parallel(squares * parts, [&](Index task) {
    const Index part = task / squares, k = task % squares / across * kSide,
                first = task % across * kSide;
    const Index depth = std::min(kSide, c.depth - k), filters = std::min(kSide, c.filters - first);
    const Scratch inputs(points.size()), slopes(points.size()), sums(square.size()),
        slab(9 * depth * kLanes);
    for (Index begin = part * t.bands / parts, i = begin; i < (part + 1) * t.bands / parts; ++i) {
      const Band band = t.band(i);
      band.read<4>(of_input, t.x, k, depth, points, inputs.data());
      band.read<2>(of_output, t.y, first, filters, points, slopes.data());
      Lookaheads none;
      for (Index point = 0; point < kPoints; ++point) {
        Sums{m, sums.data() + point * square.apart, square.step}.multiply_in_place(
            points.matrix(inputs.data(), point).transposed(), points.matrix(slopes.data(), point),
            depth, filters, band.tiles(), i > begin, none);
      }
    }
    const Numbers result = part ? Numbers{of_parts.data() + (part - 1) * size} : c.w;
    for (Index f = 0; f < filters; f += kLanes) {
      for (Index channel = 0; channel < depth; ++channel) {
        const float* own = sums.data() + channel * square.step + f;
        transform<4>(
            to_weight,
            [&](Index i, Index j) { return load(own + (4 * i + j) * square.apart, filters - f); },
            [&](Index i, Index j, Floats sum) {
              store(slab.data() + (9 * channel + 3 * i + j) * kLanes, sum);
            });
      }
      if (!all_finite(slab.data(), 9 * depth * kLanes)) is_finite = false;
      Planes{result + ((first + f) * c.depth + k) * 9, filters - f, c.depth * 9, depth * 9}
          .separate(slab.data());
    }
  });
  call.in_ranges(parts > 1 ? size : 0, parts, [&, w = c.w.floats()](Index begin, Index end) {
    for (const float* own = of_parts.data(); own < of_parts.data() + (parts - 1) * size;
         own += size) {
      for (Index i = begin; i < end; ++i) w[i] += own[i];
    }
  });
  return is_finite;
}

}  // namespace tilegrad
