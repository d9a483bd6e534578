// Max pooling that keeps NaN, and its gradient.

#include <limits>
#include <utility>

#include "windows.h"

namespace tilegrad {
namespace {

template <size_t... Lane>
Floats gather(const float* from, const int32_t* places, std::index_sequence<Lane...>) {
  return Floats{from[places[Lane]]...};
}

void max_pooling(Call& call, const Windows& windows) {
  const Tensor input = call.input(0);
  const Plane plane(windows, input.shape);
  const Index planes = product(input.shape, 0, 2), area = product(plane.sizes);
  const Index outputs = product(plane.counts), taps = product(windows.kernel);
  const float* x = input.as<float>(planes * area);
  require(area > 0 && area < INT32_MAX, "the plane is empty or too large");

  // The position of each tap of each window. One in the padding repeats a real one.
  std::vector<int32_t> plain(area), padded(product(plane.padded), -1),
      table(taps * outputs + kLanes);
  std::iota(plain.begin(), plain.end(), 0);
  plane.embed(plain.data(), padded.data());
  const Shape offsets = grid_offsets(plane.padded, windows.kernel, windows.dilations);
  const Shape corners = grid_offsets(plane.padded, plane.counts, windows.strides);
  for (Index o = 0; o < outputs; ++o) {
    int32_t first = -1;
    for (Index t = 0; t < taps && first < 0; ++t) first = padded[corners[o] + offsets[t]];
    require(first >= 0, "a window lies wholly in the padding");
    for (Index t = 0; t < taps; ++t)
      table[t * outputs + o] = std::max(first, padded[corners[o] + offsets[t]]);
  }

  Shape shape = plane.counts;
  shape.insert(shape.begin(), input.shape.begin(), input.shape.begin() + 2);
  float* maxima = call.output<float>(0, shape);
  Index* positions = call.output<Index>(1, shape);
  call.in_ranges(planes, taps * outputs, [&, outputs](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const float* from = x + i * area;
      float* best = maxima + i * outputs;
      Index* where = positions + i * outputs;
      for (Index o = 0; o < outputs; o += kLanes) {
        const int32_t* places = &table[o];
        Floats largest = splat(-std::numeric_limits<float>::infinity());
        Ints winners;
        std::memcpy(&winners, places, sizeof winners);
        for (Index t = 0; t < taps; ++t, places += outputs) {
          Ints candidates;
          std::memcpy(&candidates, places, sizeof candidates);
          const Floats values = gather(from, places, std::make_index_sequence<kLanes>());
          const Ints wins = ~(values <= largest) & (largest == largest);
          largest = wins ? values : largest;
          winners = wins ? candidates : winners;
        }
        store(best + o, largest, outputs - o);
        for (int lane = 0; lane < kLanes; ++lane) {
          if (o + lane < outputs) where[o + lane] = winners[lane];
        }
      }
    }
  });
}

void max_pooling_grad(Call& call, Shape shape) {
  const Tensor gradient = call.input(0);
  require(gradient.shape.size() > 2, "the gradient has the wrong rank");
  const Index planes = product(gradient.shape, 0, 2), outputs = product(gradient.shape, 2);
  const Index area = product(shape);
  const float* g = gradient.as<float>(planes * outputs);
  const Index* positions = call.input(1).as<Index>(planes * outputs);
  require(all_below(positions, planes * outputs, area), "a position is out of range");
  shape.insert(shape.begin(), gradient.shape.begin(), gradient.shape.begin() + 2);
  float* result = call.output<float>(0, shape);
  call.in_ranges(planes, area, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      float* to = result + i * area;
      std::fill_n(to, area, 0.0f);
      for (Index o = i * outputs; o < (i + 1) * outputs; ++o) to[positions[o]] += g[o];
    }
  });
}

const Operator kOperators[] = {
    {"MaxPooling",
     [](const Attributes& attributes) -> Kernel {
       return [windows = Windows(attributes)](Call& call) { max_pooling(call, windows); };
     }},
    {"MaxPoolingGrad",
     [](const Attributes& attributes) -> Kernel {
       return [sizes = attributes.integers("sizes")](Call& call) { max_pooling_grad(call, sizes); };
     }},
};

}  // namespace
}  // namespace tilegrad
