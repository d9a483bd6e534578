// Winograd's 3x3 convolution, which makes a tile of 2x2 outputs from 16 products instead of 36.
// It only adds and halves, so it is as accurate as the plain sum. Larger tiles are not.

#include <atomic>

#include "convolution.h"
#include "interleaving.h"
#include "packed.h"

namespace tilegrad {
namespace {

constexpr Index kStrip = Multiplier::kStrip, kPoints = 16;

template <size_t N>
using Line = std::array<Floats, N>;

// The transforms along one axis, and for the weight's gradient the transposes of the last two.
const auto of_input = [](Line<4> d) {
  return Line<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
};
const auto of_weight = [](Line<3> w) {
  return Line<4>{w[0], (w[0] + w[2] + w[1]) * 0.5f, (w[0] + w[2] - w[1]) * 0.5f, w[2]};
};
const auto to_output = [](Line<4> m) { return Line<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; };
const auto of_output = [](Line<2> g) { return Line<4>{g[0], g[0] + g[1], g[0] - g[1], -g[1]}; };
const auto to_weight = [](Line<4> m) {
  return Line<3>{m[0] + (m[1] + m[2]) * 0.5f, (m[1] - m[2]) * 0.5f, (m[1] + m[2]) * 0.5f + m[3]};
};

// Along both axes of the square `read(i, j)`, into `write(i, j, vector)`.
template <size_t Size, typename Along, typename Read, typename Write>
[[gnu::always_inline]] inline void transform(const Along& along, const Read& read,
                                             const Write& write) {
  decltype(along({})) rows[Size];
  Line<Size> line;
#pragma GCC unroll 4
  for (size_t i = 0; i < Size; ++i) {
#pragma GCC unroll 4
    for (size_t j = 0; j < Size; ++j) line[j] = read(i, j);
    rows[i] = along(line);
  }
#pragma GCC unroll 4
  for (size_t j = 0; j < rows[0].size(); ++j) {
#pragma GCC unroll 4
    for (size_t i = 0; i < Size; ++i) line[i] = rows[i][j];
    const auto column = along(line);
#pragma GCC unroll 4
    for (size_t i = 0; i < column.size(); ++i) write(i, j, column[i]);
  }
}

// For each of the 16 points, a matrix of [tile][channel].
struct Points {
  Points(Index tiles, Index channels)
      : step(round_up(channels, kStrip) + kLanes), apart(round_up(tiles, kStrip) * step + kLanes) {}

  Index size() const { return kPoints * apart; }
  Matrix matrix(float* all, Index point) const {
    return {all + point * apart, Type::kFloat, step, 1};
  }

  Index step, apart;  // with a vector to spare, or they would collide in the cache
};

// A tensor of images, and where its first tile starts.
struct Images {
  Numbers numbers;
  Index channels, height, width, top, left;
};

// Some rows of tiles, which are numbered through all the images.
struct Band {
  Index tiles() const { return (end - begin) * across; }

  // Calls `action(planes, first row of pixels, channel, first and last row of tiles, first tile)`
  // with the rows that the band's part of each image covers, a vector of channels at a time.
  template <typename Action>
  void each_slab(const Images& x, Index size, Index first_channel, Index channels,
                 const Action& action) const {
    for (Index row = begin, count; row < end; row += count) {
      const Index image = row / down, first = row % down, area = x.height * x.width;
      count = std::min(end - row, down - first);
      const Index top = std::clamp<Index>(2 * first + x.top, 0, x.height);
      const Index bottom = std::clamp<Index>(2 * (first + count - 1) + size + x.top, top, x.height);
      for (Index c = 0; c < channels; c += kLanes) {
        const Planes planes{
            x.numbers + ((image * x.channels + first_channel + c) * area + top * x.width),
            std::min<Index>(kLanes, channels - c), area, (bottom - top) * x.width};
        action(planes, top, c, first, first + count, (row - begin) * across);
      }
    }
  }

  template <size_t Size, typename Along>
  void read(const Along& along, Images x, Index first_channel, Index channels, Points points,
            float* to) const {
    const Scratch memory((2 * (end - begin) + 2) * x.width * kLanes);
    const float* slab = memory.data();
    each_slab(
        x, Size, first_channel, channels,
        [&](Planes planes, Index top, Index c, Index first, Index last, Index tile) {
          planes.interleave(memory.data());
          for (Index y = 2 * first + x.top; y < 2 * last + x.top; y += 2) {
            for (Index left = x.left; left < 2 * across + x.left; left += 2, ++tile) {
              const auto pixel = [=](Index i, Index j) {
                return load(slab + ((y + i - top) * x.width + left + j) * kLanes);
              };
              const auto is_inside = [=](Index i, Index j) {
                return y + i >= 0 && y + i < x.height && left + j >= 0 && left + j < x.width;
              };
              const auto write = [=, at = to + tile * points.step + c](Index i, Index j,
                                                                       Floats value) {
                store(at + (4 * i + j) * points.apart, value);
              };
              is_inside(0, 0) && is_inside(Size - 1, Size - 1)
                  ? transform<Size>(along, pixel, write)
                  : transform<Size>(
                        along,
                        [=](Index i, Index j) { return is_inside(i, j) ? pixel(i, j) : Floats{}; },
                        write);
            }
          }
        });
  }

  // Says whether the outputs are finite.
  bool write(const float* from, Points points, float unit, Numbers bias, Images y) const {
    const Scratch memory(2 * (end - begin) * y.width * kLanes);
    float* slab = memory.data();
    Floats faults{};
    each_slab(y, 2, 0, y.channels,
              [&](Planes planes, Index top, Index c, Index first, Index last, Index tile) {
                const Floats shift = bias.data ? bias.get(c, planes.count) : Floats{};
                for (Index row = 2 * first; row < 2 * last; row += 2) {
                  for (Index left = 0; left < y.width; left += 2, ++tile) {
                    Floats own{};
                    transform<4>(
                        to_output,
                        [=, at = from + tile * points.step + c](Index i, Index j) {
                          return load(at + (4 * i + j) * points.apart, planes.count);
                        },
                        [&](Index i, Index j, Floats sum) {
                          own += sum;
                          if (left + j < y.width)
                            store(slab + ((row + i - top) * y.width + left + j) * kLanes,
                                  sum * unit + shift);
                        });
                    faults += own * 0;
                  }
                }
                planes.separate(slab);
              });
    return total(faults) == 0;
  }

  Index down, across;  // the tiles of an image
  Index begin, end;
};

struct Tiling {
  explicit Tiling(const Convolution& c) {
    const Axis &rows = c.plan.axes[0], &columns = c.plan.axes[1];
    const auto origin = [](const Axis& axis) {
      return std::min(axis.parts[0].firsts[0], axis.parts[0].firsts[2]);
    };
    x = {c.x, c.depth, rows.size, columns.size, origin(rows), origin(columns)};
    y = {c.y, c.filters, rows.output_size, columns.output_size, 0, 0};
    down = ceil_div(y.height, 2), across = ceil_div(y.width, 2), all = c.batch * down;
    length = std::max<Index>(kTiles / across, 1), bands = ceil_div(all, length);
  }

  Band band(Index i) const { return {down, across, i * length, std::min(all, (i + 1) * length)}; }

  static constexpr Index kTiles = 96;  // of a band
  Images x, y;
  Index down, across, all, length, bands;
};

// As [point][strip of filters], packed.
void pack_weights(Call& call, const Convolution& c, const Multiplier& m, float* to) {
  const Index by_filter = c.transposed ? 9 : 9 * c.depth,
              by_channel = c.transposed ? 9 * c.filters : 9;
  const Index strips = ceil_div(c.filters, kStrip), layers = m.chunks(c.depth);
  call.in_ranges(strips * layers, kPoints * kStrip * m.chunk_depth, [&](Index begin, Index end) {
    const Index apart = m.chunk_depth * kStrip + kLanes;
    const Scratch points(kPoints * apart);
    for (Index task = begin; task < end; ++task) {
      const Index first = task / layers * kStrip, k = task % layers * m.chunk_depth;
      const Index width = std::min(kStrip, c.filters - first),
                  depth = std::min(m.chunk_depth, c.depth - k);
      for (Index f = 0; f < width; f += kLanes) {
        for (Index channel = 0; channel < depth; ++channel) {
          float taps[9 * kLanes], *own = points.data() + channel * kStrip + f;
          Planes{c.w + ((first + f) * by_filter + (k + channel) * by_channel), width - f, by_filter,
                 9}
              .interleave(taps);
          transform<3>(
              of_weight,
              [&](Index i, Index j) {
                return load(taps + (c.transposed ? 8 - 3 * i - j : 3 * i + j) * kLanes);
              },
              [=](Index i, Index j, Floats value) { store(own + (4 * i + j) * apart, value); });
        }
      }
      for (Index point = 0; point < kPoints; ++point) {
        m.pack_right(
            {points.data() + point * apart, Type::kFloat, kStrip, 1}, depth, width,
            to + m.right_size(c.depth, point * strips * kStrip + first) + m.right_size(k, kStrip));
      }
    }
  });
}

}  // namespace

bool suits_winograd(const Convolution& c) {
  const auto is_plain = [](const Axis& axis) {
    const Shape& firsts = axis.parts[0].firsts;
    return axis.stride == 1 && axis.parts[0].step == 1 && axis.kernel == 3 &&
           std::abs(firsts[2] - firsts[0]) == 2;
  };
  const auto& axes = c.plan.axes;
  if (c.rounds || c.groups > 1 || axes.size() != 2 || !is_plain(axes[0]) || !is_plain(axes[1]))
    return false;
  const Tiling t(c);
  const Index tiles = t.all * t.across;
  const Index least = std::min(c.depth, c.filters);
  // Where products are fast, large weights cost more to transform than that saves.
  if (Multiplier::splitting().splits() && least > 128) return false;
  return least >= 32 && tiles >= std::max<Index>(128, least / 2) && 3 * tiles <= c.batch * c.plane;
}

bool convolve_by_winograd(Call& call, const Convolution& c) {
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
          {weights.data() + point * each, c.depth}, band.tiles(), c.filters);
    }
    if (!band.write(sums, points, m.unit, c.bias, t.y)) is_finite = false;
  });
  return is_finite;
}

// A task owns the sums of some channels and filters over some bands, so the result doesn't depend
// on the number of threads.
bool weight_gradient_by_winograd(Call& call, const Convolution& c) {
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
      for (Index point = 0; point < kPoints; ++point) {
        Sums{m, sums.data() + point * square.apart, square.step}.multiply(
            {m, points.matrix(inputs.data(), point).transposed(), depth, band.tiles()}, 0,
            {m, points.matrix(slopes.data(), point), band.tiles(), filters}, depth, filters,
            i > begin);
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
