// Convolution with a vector of neighbouring outputs, for a few filters at a time.

#include <array>
#include <utility>

#include "convolution.h"

namespace tilegrad {
namespace {

constexpr int kFilters = 4, kVectors = 3 * kRegisters / 16;  // the register tile
constexpr Index kCachedFloats = 24 * 1024;

struct Vector {
  Index source;
  bool is_whole;
  std::array<int32_t, kLanes> targets;  // negative for a lane that is no output
};

// Covers the outputs with vectors. Those that end a row may overlap the one before.
std::vector<Vector> cover(const Shape& sources, const Shape& targets, Index width, bool by_rows) {
  std::vector<Vector> vectors;
  for (size_t i = 0; i < sources.size();) {
    if (by_rows) i -= std::max<Index>(0, i % width + kLanes - width);
    Vector& vector = vectors.emplace_back(Vector{sources[i], true, {}});
    vector.targets.fill(-1);
    for (; i < sources.size() && sources[i] < vector.source + kLanes; ++i) {
      vector.targets[sources[i] - vector.source] = targets[i];
    }
    for (int lane = 0; lane < kLanes; ++lane)
      vector.is_whole &= vector.targets[lane] == vector.targets[0] + lane;
  }
  return vectors;
}

std::vector<Vector> cover(const Part& part) {
  const std::vector<Vector> dense = cover(part.sources, part.targets, part.width, false);
  const size_t by_rows = part.sources.size() / part.width * ceil_div(part.width, kLanes);
  const bool is_wide = part.width >= kLanes && 8 * by_rows <= 9 * dense.size();
  return is_wide ? cover(part.sources, part.targets, part.width, true) : dense;
}

struct Tile {
  const Part& part;
  const float *image, *weights, *biases;
  const Vector* vectors;
  float* result;
  Index plane;
};

template <int Filters, int Vectors>
void correlate(const Tile& tile) {
  Floats sums[Filters][Vectors] = {};
  const float *sources[Vectors], *weights = tile.weights;
  for (int v = 0; v < Vectors; ++v) sources[v] = tile.image + tile.vectors[v].source;
  for (const Index offset : tile.part.offsets) {
    Floats x[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) x[v] = load(sources[v] + offset);
#pragma GCC unroll 8
    for (int f = 0; f < Filters; ++f) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[f][v] += weights[f] * x[v];
    }
    weights += Filters;
  }
  alignas(Floats) float done[Vectors][Filters][kLanes];
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
#pragma GCC unroll 8
    for (int f = 0; f < Filters; ++f)
      store(done[v][f], sums[f][v] + (tile.biases ? tile.biases[f] : 0));
  }
  for (int v = 0; v < Vectors; ++v) {
    const auto& targets = tile.vectors[v].targets;
    if (tile.vectors[v].is_whole) {
      for (int f = 0; f < Filters; ++f)
        store(tile.result + f * tile.plane + targets[0], load(done[v][f]));
      continue;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int f = 0; f < Filters && targets[lane] >= 0; ++f)
        tile.result[f * tile.plane + targets[lane]] = done[v][f][lane];
    }
  }
}

template <size_t... N>
constexpr auto tile_table(std::index_sequence<N...>) {
  return std::array{correlate<N / kVectors + 1, N % kVectors + 1>...};
}
constexpr auto kTiles = tile_table(std::make_index_sequence<kFilters * kVectors>());

}  // namespace

void convolve_directly(Call& call, const Convolution& problem) {
  const Plan& plan = problem.plan;
  const Index batch = problem.batch, groups = problem.groups, depth = problem.depth,
              filters = problem.filters, taps = problem.taps, area = problem.area,
              plane = problem.plane;
  const float *x = problem.x.floats(), *w = problem.w.floats(), *bias = problem.bias.floats();
  float* y = problem.y.floats();
  std::vector<std::vector<Vector>> covers;
  Index per_filter = 0;
  for (const Part& part : plan.parts)
    covers.push_back(cover(part)), per_filter += part.offsets.size();

  // A tile's weights are [part][channel][tap][filter].
  const Index tiles = ceil_div(filters, kFilters);
  const Scratch weights(groups * filters * per_filter);
  float* packed = weights.data();
  call.in_ranges(groups * tiles, kFilters * per_filter, [&](Index begin, Index end) {
    const Index by_filter = problem.transposed ? taps : depth * taps,
                by_channel = problem.transposed ? filters * taps : taps;
    for (Index i = begin; i < end; ++i) {
      const Index group = i / tiles, first = i % tiles * kFilters,
                  count = std::min<Index>(kFilters, filters - first);
      const float* from = w + group * filters * depth * taps + first * by_filter;
      float* to = packed + (group * filters + first) * per_filter;
      for (const Part& part : plan.parts) {
        for (Index c = 0; c < depth; ++c) {
          for (const Index tap : part.taps) {
            for (Index f = 0; f < count; ++f) *to++ = from[f * by_filter + c * by_channel + tap];
          }
        }
      }
    }
  });

  // Few images are shared out by filters too.
  const Index shares = std::min(tiles, ceil_div(kLeastTasks, batch * groups));
  const Index stretch =
      std::max<Index>(1, kCachedFloats / (std::max<Index>(1, depth * plan.staged / plan.area) *
                                          kLanes * kVectors)) *
      kVectors;
  call.in_ranges(batch * groups * shares, filters * plane / shares, [&](Index begin, Index end) {
    const Scratch staged(depth * plan.staged + kLanes);
    float* image = staged.data();
    std::fill_n(image, depth * plan.staged + kLanes, 0.0f);
    for (Index task = begin; task < end; ++task) {
      const Index i = task / shares, share = task % shares, before = i % groups * filters;
      for (Index c = 0; c < depth; ++c)
        plan.stage(x + (i * depth + c) * area, image + c * plan.staged);
      for (size_t p = 0, earlier = 0; p < covers.size();
           earlier += plan.parts[p++].offsets.size()) {
        for (Index start = 0, all = covers[p].size(); start < all; start += stretch) {
          for (Index t = share * tiles / shares; t < (share + 1) * tiles / shares; ++t) {
            const Index f = t * kFilters, count = std::min<Index>(kFilters, filters - f);
            Tile tile{plan.parts[p],
                      image,
                      packed + (before + f) * per_filter + earlier * count,
                      bias ? bias + before + f : nullptr,
                      nullptr,
                      y + (i * filters + f) * plane,
                      plane};
            for (Index v = start; v < std::min(all, start + stretch); v += kVectors) {
              tile.vectors = &covers[p][v];
              kTiles[(count - 1) * kVectors + std::min<Index>(kVectors, all - v) - 1](tile);
            }
          }
        }
      }
    }
  });
}

}  // namespace tilegrad
