// Direct convolution and transposed convolution, channels first, in any number of dimensions.
//
// An image is first staged: padded, and split by the remainders of its stride. Every tap of the
// kernel is then a fixed offset, so a vector of neighbouring outputs needs plain loads alone.
// A transposed convolution is one such correlation for each remainder of the output.

#include <array>
#include <memory>
#include <utility>

#include "simd.h"
#include "windows.h"

namespace tilegrad {
namespace {

constexpr int kFilters = 4, kVectors = 3 * kRegisters / 16;  // the register tile
constexpr Index kCachedFloats = 24 * 1024;

constexpr Index floor_div(Index a, Index b) { return (a - ((a % b) + b) % b) / b; }

// Along one axis, outputs `start + j * step` take tap `taps[t]` from `firsts[t] + j * stride`.
struct AxisPart {
  Index start, step, count;
  Shape taps, firsts;
};

struct Axis {
  Index size, output_size, kernel, stride, lowest = 0, extent = 1;
  std::vector<AxisPart> parts;
  Shape phases;  // the remainders that are staged

  void lay_out() {
    Index highest = 0;
    for (const AxisPart& part : parts) {
      for (const Index first : part.firsts) {
        lowest = std::min(lowest, floor_div(first, stride));
        if (phase_of(first) == static_cast<Index>(phases.size()))
          phases.push_back(remainder(first));
      }
      highest = std::max(highest, part.count);
      for (const Index first : part.firsts)
        highest = std::max(highest, floor_div(first, stride) + part.count);
    }
    extent = highest - lowest;
  }

  Index remainder(Index first) const { return first - floor_div(first, stride) * stride; }
  Index phase_of(Index first) const {
    return std::find(phases.begin(), phases.end(), remainder(first)) - phases.begin();
  }
};

Axis axis_of(const Windows& windows, size_t a, Index size, Index output_size, bool transposed) {
  const Index stride = windows.strides[a], pad = windows.pads[a], dilation = windows.dilations[a];
  Axis axis{size, output_size, windows.kernel[a], transposed ? 1 : stride, 0, 1, {}, {}};
  const Index step = transposed ? stride : 1;
  for (Index start = 0; start < std::min(step, output_size); ++start) {
    AxisPart& part =
        axis.parts.emplace_back(AxisPart{start, step, ceil_div(output_size - start, step), {}, {}});
    for (Index tap = 0; tap < axis.kernel; ++tap) {
      const Index reach = transposed ? start + pad - tap * dilation : tap * dilation - pad;
      if (reach % step) continue;
      part.taps.push_back(tap);
      part.firsts.push_back(reach / step);
    }
  }
  axis.lay_out();
  return axis;
}

// Appends an axis to a list of flat positions.
template <typename Position>
void extend(Shape& flat, Index scale, Index count, const Position& position) {
  Shape longer;
  for (const Index outer : flat) {
    for (Index i = 0; i < count; ++i) longer.push_back(outer * scale + position(i));
  }
  flat = std::move(longer);
}

struct Vector {
  Index source;
  bool is_whole;
  std::array<int32_t, kLanes> targets;  // negative for a lane that is no output
};

struct Part {
  Shape taps;                    // in the kernel
  std::vector<int32_t> offsets;  // in the staged image, by channel and tap
  std::vector<Vector> vectors;
  Index weights;  // where its packed weights start, for each filter
};

struct Run {
  Index from, to, count;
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

struct Plan {
  Plan(const Windows& windows, const Shape& input, const Shape& sizes, Index depth, bool transposed)
      : shape(input) {
    for (size_t a = 0; a < sizes.size(); ++a) {
      const Axis& axis = axes.emplace_back(axis_of(windows, a, input[a + 2], sizes[a], transposed));
      area *= axis.extent;
      staged *= axis.extent * axis.phases.size();
    }
    require(std::max(depth * staged, product(sizes)) < INT32_MAX, "an image is too large");
    if (staged) find_runs(0, 0, 0, 0);
    add_parts({}, depth);
  }

  bool serves(const Shape& input) const {  // with any batch
    return std::equal(shape.begin() + 1, shape.end(), input.begin() + 1);
  }

  void find_runs(size_t a, Index from, Index phase, Index to) {
    const Axis& axis = axes[a];
    for (size_t p = 0; p < axis.phases.size(); ++p) {
      const Index count = ceil_div(axis.size - axis.phases[p], axis.stride);
      const Run run{from * axis.size + axis.phases[p], to * axis.extent - axis.lowest,
                    std::min(count, axis.extent + axis.lowest)};
      const Index phases = phase * axis.phases.size() + p;
      if (a + 1 == axes.size()) {
        runs.push_back({run.from, phases * area + run.to, run.count});
      } else {
        for (Index i = 0; i < run.count; ++i)
          find_runs(a + 1, run.from + i * axis.stride, phases, run.to + i);
      }
    }
  }

  void add_parts(std::vector<const AxisPart*> chosen, Index depth) {
    if (chosen.size() < axes.size()) {
      const Axis& axis = axes[chosen.size()];
      chosen.push_back(nullptr);
      for (const AxisPart& part : axis.parts) {
        chosen.back() = &part;
        add_parts(chosen, depth);
      }
      return;
    }
    Shape taps{0}, phases{0}, shifts{0}, sources{0}, targets{0};
    for (size_t a = 0; a < axes.size(); ++a) {
      const Axis& axis = axes[a];
      const AxisPart& part = *chosen[a];
      const Index count = part.taps.size();
      extend(taps, axis.kernel, count, [&](Index t) { return part.taps[t]; });
      extend(phases, axis.phases.size(), count,
             [&](Index t) { return axis.phase_of(part.firsts[t]); });
      extend(shifts, axis.extent, count,
             [&](Index t) { return floor_div(part.firsts[t], axis.stride) - axis.lowest; });
      extend(sources, axis.extent, part.count, [&](Index j) { return j; });
      extend(targets, axis.output_size, part.count,
             [&](Index j) { return part.start + j * part.step; });
    }
    const Index width = chosen.back()->count;
    Part part{taps, {}, cover(sources, targets, width, false), weights_per_filter};
    const Index by_rows = sources.size() / width * ceil_div(width, kLanes);
    if (width >= kLanes && 8 * by_rows <= 9 * static_cast<Index>(part.vectors.size())) {
      part.vectors = cover(sources, targets, width, true);
    }
    for (Index c = 0; c < depth; ++c) {
      for (size_t t = 0; t < taps.size(); ++t)
        part.offsets.push_back(c * staged + phases[t] * area + shifts[t]);
    }
    weights_per_filter += part.offsets.size();
    parts.push_back(std::move(part));
  }

  void stage(const float* plane, float* to) const {
    const Index stride = axes.back().stride;
    for (const Run& run : runs) {
      const float* from = plane + run.from;
      if (stride == 1) {
        copy_row(from, run.count, to + run.to);
      } else {
        for (Index i = 0; i < run.count; ++i) to[run.to + i] = from[i * stride];
      }
    }
  }

  Shape shape;
  std::vector<Axis> axes;
  Index area = 1, staged = 1, weights_per_filter = 0;
  std::vector<Run> runs;
  std::vector<Part> parts;
};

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
  for (const int32_t offset : tile.part.offsets) {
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

struct Convolution {
  explicit Convolution(const Attributes& attributes)
      : windows(attributes),
        sizes(attributes.integers("sizes")),
        groups(attributes.integer("group")),
        transposed(attributes.integer("transposed")) {}

  void operator()(Call& call) {
    const Tensor input = call.input(0), weight = call.input(1);
    const size_t rank = windows.kernel.size() + 2;
    require(input.shape.size() == rank && weight.shape.size() == rank && sizes.size() + 2 == rank,
            "an operand has the wrong rank");
    require(groups > 0 && product(sizes) > 0, "the result is empty");
    const Index batch = input.shape[0], depth = input.shape[1] / groups,
                taps = product(windows.kernel);
    const Index filters = transposed ? weight.shape[1] : weight.shape[0] / groups;
    const Index area = product(input.shape, 2), plane = product(sizes);
    const float* x = input.as<float>(batch * groups * depth * area);
    const float* w = weight.as<float>(groups * filters * depth * taps);
    const float* bias =
        call.input_count() > 2 ? call.input(2).as<float>(groups * filters) : nullptr;
    Shape shape = sizes;
    shape.insert(shape.begin(), {batch, groups * filters});
    float* y = call.output<float>(0, shape);
    if (!input.size()) {
      for (Index i = 0; i < batch * groups * filters; ++i)
        std::fill_n(y + i * plane, plane, bias ? bias[i % (groups * filters)] : 0);
      return;
    }
    if (!cached || !cached->serves(input.shape))
      cached = std::make_shared<Plan>(windows, input.shape, sizes, depth, transposed);
    const Plan& plan = *cached;

    // A tile's weights are [part][channel][tap][filter].
    const Index tiles = ceil_div(filters, kFilters), per_filter = plan.weights_per_filter;
    const Scratch weights(groups * filters * per_filter);
    float* packed = weights.data();
    call.in_ranges(groups * tiles, kFilters * per_filter, [&](Index begin, Index end) {
      const Index by_filter = transposed ? taps : depth * taps,
                  by_channel = transposed ? filters * taps : taps;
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
        for (const Part& part : plan.parts) {
          for (Index start = 0, all = part.vectors.size(); start < all; start += stretch) {
            for (Index t = share * tiles / shares; t < (share + 1) * tiles / shares; ++t) {
              const Index f = t * kFilters, count = std::min<Index>(kFilters, filters - f);
              Tile tile{part,
                        image,
                        packed + (before + f) * per_filter + part.weights * count,
                        bias ? bias + before + f : nullptr,
                        nullptr,
                        y + (i * filters + f) * plane,
                        plane};
              for (Index v = start; v < std::min(all, start + stretch); v += kVectors) {
                tile.vectors = &part.vectors[v];
                kTiles[(count - 1) * kVectors + std::min<Index>(kVectors, all - v) - 1](tile);
              }
            }
          }
        }
      }
    });
  }

  Windows windows;
  Shape sizes;
  Index groups;
  bool transposed;
  std::shared_ptr<Plan> cached;
};

const Operator kOperator{
    "DirectConv", [](const Attributes& attributes) -> Kernel { return Convolution(attributes); }};

}  // namespace
}  // namespace tilegrad
