// The gradient of a convolution's weight, image by image so that each stays in the cache.
//
// With many filters it is a sum of outer products: the output gradient is transposed so that a
// vector holds neighbouring filters, and each element of the padded input is broadcast straight
// from where it lies. With few, as in a depthwise convolution, it is dot products along the rows.

#include "functions.h"
#include "transposing.h"
#include "windows.h"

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

struct Problem {
  Problem(Call& call, const Windows& windows, Index group_count, float* weights)
      : plane(windows, call.input(0).shape), groups(group_count), result(weights) {
    const Tensor input = call.input(0), gradient = call.input(1);
    require(input.shape[1] % groups == 0 && gradient.shape[1] % groups == 0, "uneven groups");
    const Shape counts(gradient.shape.begin() + 2, gradient.shape.end());
    for (size_t axis = 0; axis < counts.size(); ++axis) {
      require(counts[axis] <= plane.counts[axis], "the gradient is larger than the output");
    }
    batch = input.shape[0], depth = input.shape[1] / groups, filters = gradient.shape[1] / groups;
    area = product(plane.sizes), padded = product(plane.padded), outputs = product(counts);
    x = input.as<float>(batch * groups * depth * area);
    g = gradient.as<float>(batch * groups * filters * outputs);
    places = grid_offsets(plane.padded, counts, windows.strides);
    const Shape in_kernel = grid_offsets(plane.padded, windows.kernel, windows.dilations);
    for (Index c = 0; c < depth; ++c) {
      for (const Index tap : in_kernel) taps.push_back(c * padded + tap);
    }
    tap_count = taps.size();
    taps.resize(round_up(tap_count, kTaps), 0);
  }

  Index image_size() const { return depth * padded + kLanes; }

  void embed(Index n, Index group, float* image) const {
    for (Index c = 0; c < depth; ++c)
      plane.embed(x + ((n * groups + group) * depth + c) * area, image + c * padded);
  }

  const float* gradient_of(Index n, Index group, Index filter) const {
    return g + ((n * groups + group) * filters + filter) * outputs;
  }

  Plane plane;
  Index groups, batch, depth, filters, area, padded, outputs, tap_count;
  const float *x, *g;
  float* result;
  Shape taps, places;
};

// Tasks own their sums, so the result doesn't depend on the number of threads.
void by_outer_products(Call& call, const Problem& p) {
  const int vectors = p.filters <= kLanes ? 1 : p.filters <= 2 * kLanes ? 2 : kMostVectors;
  const auto add_tile = vectors == 1   ? accumulate<1>
                        : vectors == 2 ? accumulate<2>
                                       : accumulate<kMostVectors>;
  const Index width = vectors * kLanes, panels = ceil_div(p.filters, width), taps = p.taps.size();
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
    const Scratch of_image(p.image_size()), of_block(kPlacesPerBlock * width);
    float *image = of_image.data(), *block = of_block.data();
    clear(image, p.image_size());
    float* sums = all_sums + part * per_part + group * panels * taps * width;
    std::fill(sums + begin * taps * width, sums + end * taps * width, 0.0f);
    for (Index n = part * p.batch / parts; n < (part + 1) * p.batch / parts; ++n) {
      p.embed(n, group, image);
      for (Index start = 0; start < p.outputs; start += kPlacesPerBlock) {
        const Index count = std::min(kPlacesPerBlock, p.outputs - start);
        for (Index panel = begin; panel < end; ++panel) {
          transpose(p.gradient_of(n, group, panel * width) + start, p.outputs,
                    std::min(width, p.filters - panel * width), count, block, width, width);
          for (Index tap = 0; tap < taps; tap += kTaps) {
            add_tile(image, &p.taps[tap], &p.places[start], count, block,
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
      transpose(sums, width, p.tap_count, std::min(width, p.filters - first),
                p.result + (panel / panels * p.filters + first) * p.tap_count, p.tap_count,
                p.tap_count);
    }
  });
}

// The gradient is spread out like the padded input. Lanes between its elements are masked off.
void by_dot_products(Call& call, const Problem& p) {
  const Index span = round_up(p.places.back() + 1, kLanes);
  std::vector<float> is_place(span);
  for (const Index place : p.places) is_place[place] = 1;
  Shape starts;
  for (Index i = 0; i < span; i += kLanes) {
    if (total(load(&is_place[i]))) starts.push_back(i);
  }
  const Index width = p.plane.counts.back();
  const bool has_rows = p.outputs % width == 0 && p.places[width - 1] == width - 1 &&
                        p.outputs == product(p.plane.counts);
  call.parallel(p.groups, [&](Index group) {
    const Index sum_count = p.filters * p.taps.size() * kLanes;
    const Scratch of_image(p.image_size()), of_spread(span), of_sums(sum_count);
    float *image = of_image.data(), *spread = of_spread.data(), *sums = of_sums.data();
    clear(image, p.image_size()), clear(spread, span), clear(sums, sum_count);
    for (Index n = 0; n < p.batch; ++n) {
      p.embed(n, group, image);
      for (Index f = 0; f < p.filters; ++f) {
        const float* g = p.gradient_of(n, group, f);
        for (Index o = 0; has_rows && o < p.outputs; o += width)
          copy_row(g + o, width, spread + p.places[o]);
        for (Index o = 0; !has_rows && o < p.outputs; ++o) spread[p.places[o]] = g[o];
        for (size_t first = 0; first < p.taps.size(); first += kTaps) {
          Floats tile[kTaps] = {};
          for (const Index i : starts) {
            const Floats gradient = load(spread + i);
            const Ints mask = load(&is_place[i]) != 0;
#pragma GCC unroll 8
            for (int t = 0; t < kTaps; ++t)
              tile[t] += gradient * Floats(Ints(load(image + p.taps[first + t] + i)) & mask);
          }
          float* to = sums + (f * p.taps.size() + first) * kLanes;
#pragma GCC unroll 8
          for (int t = 0; t < kTaps; ++t) store(to + t * kLanes, load(to + t * kLanes) + tile[t]);
        }
      }
    }
    for (Index f = 0; f < p.filters; ++f) {
      for (Index t = 0; t < p.tap_count; ++t) {
        p.result[(group * p.filters + f) * p.tap_count + t] =
            total(load(sums + (f * p.taps.size() + t) * kLanes));
      }
    }
  });
}

const Operator kOperator{
    "ConvGradWeight", [](const Attributes& attributes) -> Kernel {
      return [windows = Windows(attributes), groups = attributes.integer("group")](Call& call) {
        const Tensor &input = call.input(0), &gradient = call.input(1);
        require(groups > 0 && input.shape.size() > 2 && gradient.shape.size() == input.shape.size(),
                "an operand has the wrong rank");
        Shape shape = windows.kernel;
        shape.insert(shape.begin(), {gradient.shape[1], input.shape[1] / groups});
        float* result = call.output<float>(0, shape);
        if (!input.size() || !gradient.size()) return clear(result, product(shape));
        const Problem problem(call, windows, groups, result);
        (problem.filters <= 2 && groups > 1 ? by_dot_products : by_outer_products)(call, problem);
      };
    }};

}  // namespace
}  // namespace tilegrad
