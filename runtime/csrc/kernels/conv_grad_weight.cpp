// The gradient of a convolution's weight, as a sum of outer products.
//
// The output gradient is transposed so that a vector holds neighbouring filters. Each element of
// the padded input is then broadcast straight from where it lies, with no matrix of columns.

#include <memory>

#include "simd.h"
#include "windows.h"

namespace tilegrad {
namespace {

constexpr int kTaps = 6;                      // rows of the register tile
constexpr int kMostVectors = kRegisters / 8;  // and its columns
constexpr Index kPlacesPerBlock = 256;        // keeps a block of the gradient in the first cache
constexpr Index kLeastTasks = 8;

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
  for (int t = 0; t < kTaps; ++t) {
    for (int v = 0; v < Vectors; ++v, sums += kLanes) store(sums, load(sums) + tile[t][v]);
  }
}

void conv_grad_weight(Call& call, const Windows& windows, Index groups) {
  const Tensor input = call.input(0), gradient = call.input(1);
  const Plane plane(windows, input.shape);
  require(gradient.shape.size() == input.shape.size(), "the gradient has the wrong rank");
  const Index batch = input.shape[0], channels = input.shape[1], all_filters = gradient.shape[1];
  require(groups > 0 && channels % groups == 0 && all_filters % groups == 0, "uneven groups");
  const Shape counts(gradient.shape.begin() + 2, gradient.shape.end());
  for (size_t axis = 0; axis < counts.size(); ++axis) {
    require(counts[axis] <= plane.counts[axis], "the gradient is larger than the output");
  }
  const Index depth = channels / groups, filters = all_filters / groups;
  const Index area = product(plane.sizes), padded = product(plane.padded),
              outputs = product(counts);
  const float* x = input.as<float>(batch * channels * area);
  const float* g = gradient.as<float>(batch * all_filters * outputs);

  Shape taps, places;
  const Shape in_kernel = grid_offsets(plane.padded, windows.kernel, windows.dilations);
  const Shape in_image = grid_offsets(plane.padded, counts, windows.strides);
  for (Index c = 0; c < depth; ++c) {
    for (const Index tap : in_kernel) taps.push_back(c * padded + tap);
  }
  for (Index n = 0; n < batch; ++n) {
    for (const Index place : in_image) places.push_back(n * channels * padded + place);
  }
  const Index tap_count = taps.size(), place_count = places.size();
  const Index tiles = ceil_div(tap_count, kTaps);
  taps.resize(tiles * kTaps, 0);

  Shape shape = windows.kernel;
  shape.insert(shape.begin(), {all_filters, depth});
  float* result = call.output<float>(0, shape);
  if (product(shape) == 0) return;

  const int vectors = filters <= kLanes ? 1 : filters <= 2 * kLanes ? 2 : kMostVectors;
  const auto add_tile = vectors == 1   ? accumulate<1>
                        : vectors == 2 ? accumulate<2>
                                       : accumulate<kMostVectors>;
  const Index width = vectors * kLanes, panels = ceil_div(filters, width);

  // A panel is [place][filter] for `width` filters of one group.
  const std::unique_ptr<float[]> images(new float[batch * channels * padded]);
  const std::unique_ptr<float[]> transposed(new float[groups * panels * place_count * width]);
  call.in_ranges(batch * channels, padded, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) plane.embed(x + i * area, 0.0f, &images[i * padded]);
  });
  call.in_ranges(groups * panels * batch, outputs * width, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index panel = i / batch, first = panel % panels * width;
      const Index real = std::min(width, filters - first);
      const float* from =
          g + (i % batch * all_filters + panel / panels * filters + first) * outputs;
      float* to = &transposed[i * outputs * width];
      for (Index p = 0; p < outputs; ++p, to += width) {
        for (Index f = 0; f < real; ++f) to[f] = from[f * outputs + p];
        std::fill(to + real, to + width, 0.0f);
      }
    }
  });

  // Tasks own their sums, so the result doesn't depend on the number of threads.
  const Index parts = std::min(tiles, ceil_div(kLeastTasks, groups * panels));
  std::vector<float> all_sums(groups * panels * tiles * kTaps * width);
  call.parallel(groups * panels * parts, [&](Index task) {
    const Index panel = task / parts, group = panel / panels, first = panel % panels * width;
    const Index begin = task % parts * tiles / parts * kTaps;
    const Index end = (task % parts + 1) * tiles / parts * kTaps;
    float* sums = &all_sums[panel * tiles * kTaps * width];
    for (Index p = 0; p < place_count; p += kPlacesPerBlock) {
      for (Index tap = begin; tap < end; tap += kTaps) {
        add_tile(&images[group * depth * padded], &taps[tap], &places[p],
                 std::min(kPlacesPerBlock, place_count - p),
                 &transposed[(panel * place_count + p) * width], sums + tap * width);
      }
    }
    for (Index f = 0; f < std::min(width, filters - first); ++f) {
      float* row = result + (group * filters + first + f) * tap_count;
      for (Index tap = begin; tap < std::min(end, tap_count); ++tap)
        row[tap] = sums[tap * width + f];
    }
  });
}

const Operator kOperator{
    "ConvGradWeight", {Type::kFloat}, [](const Attributes& attributes) -> Kernel {
      return [windows = Windows(attributes), groups = attributes.integer("group")](Call& call) {
        conv_grad_weight(call, windows, groups);
      };
    }};

}  // namespace
}  // namespace tilegrad
