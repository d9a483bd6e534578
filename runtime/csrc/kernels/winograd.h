// The transforms of Winograd's 3x3 convolution, which makes a tile of 2x2 outputs from 16 products
// instead of 36. It only adds and halves, so it is as accurate as the plain sum. Larger tiles are
// not.
#pragma once

#include "convolution.h"
#include "interleaving.h"
#include "multiplier.h"

namespace tilegrad::winograd {

constexpr Index kStrip = Multiplier::kStrip, kPoints = 16;

template <size_t N>
using Line = std::array<Floats, N>;

// The transforms along one axis, and for the weight's gradient the transposes of the last two.
inline const auto of_input = [](Line<4> d) {
  return Line<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
};
inline const auto of_weight = [](Line<3> w) {
  return Line<4>{w[0], (w[0] + w[2] + w[1]) * 0.5f, (w[0] + w[2] - w[1]) * 0.5f, w[2]};
};
inline const auto to_output = [](Line<4> m) {
  return Line<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
};
inline const auto of_output = [](Line<2> g) {
  return Line<4>{g[0], g[0] + g[1], g[0] - g[1], -g[1]};
};
inline const auto to_weight = [](Line<4> m) {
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
  bool write(const float* from, Points points, float unit, Numbers bias, Images y,
             Index first_channel, Index channels) const {
    const Scratch memory(2 * (end - begin) * y.width * kLanes);
    float* slab = memory.data();
    Floats faults{};
    each_slab(y, 2, first_channel, channels,
              [&](Planes planes, Index top, Index c, Index first, Index last, Index tile) {
                const Floats shift =
                    bias.data ? bias.get(first_channel + c, planes.count) : Floats{};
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

  Index tiles() const { return all * across; }
  Band part(Index i, Index parts) const {
    return {down, across, i * all / parts, (i + 1) * all / parts};
  }
  Band band(Index i) const { return {down, across, i * length, std::min(all, (i + 1) * length)}; }

  static constexpr Index kTiles = 96;  // of a band
  Images x, y;
  Index down, across, all, length, bands;
};

// The weights from some channels to a strip of filters.
struct Weights {
  // Each point's are [channel][filter], and lie `apart`.
  void transform(float* to, Index apart) const {
    for (Index f = 0; f < width(); f += kLanes) {
      for (Index channel = 0; channel < depth(); ++channel) {
        float taps[9 * kLanes], *own = to + channel * kStrip + f;
        Planes{from(f, channel), width() - f, by_filter(), 9}.interleave(taps);
        winograd::transform<3>(
            of_weight,
            [&](Index i, Index j) {
              return load(taps + (c.transposed ? 8 - 3 * i - j : 3 * i + j) * kLanes);
            },
            [=](Index i, Index j, Floats value) { store(own + (4 * i + j) * apart, value); });
      }
    }
  }

  Weights next() const {
    const bool is_last = k + depth() == c.depth;
    return {c, is_last ? filter + kStrip : filter, is_last ? 0 : k + depth(), most_depth};
  }

  Lookahead ahead(Index steps) const {
    if (width() <= 0) return {};
    const Matrix rows{from(0, 0).data, c.w.type, std::max(by_filter(), by_channel()), 1};
    return c.transposed ? Lookahead(rows, depth(), 9 * width(), steps)
                        : Lookahead(rows, width(), 9 * depth(), steps);
  }

  Index width() const { return std::min(kStrip, c.filters - filter); }
  Index depth() const { return std::min(most_depth, c.depth - k); }
  Index by_filter() const { return c.transposed ? 9 : 9 * c.depth; }
  Index by_channel() const { return c.transposed ? 9 * c.filters : 9; }
  Numbers from(Index f, Index channel) const {
    return c.w + ((filter + f) * by_filter() + (k + channel) * by_channel());
  }

  const Convolution& c;
  Index filter, k, most_depth;
};

}  // namespace tilegrad::winograd
