// Max pooling that keeps NaN, and its gradient.

#include <memory>

#include "functions.h"
#include "windows.h"

namespace tilegrad {
namespace {

// Covers a plane's outputs with vectors, so that each tap's inputs lie within two vectors.
struct Cover {
  struct Outputs {
    Index first, count;
    Ints fallbacks;  // a real place in each window
  };

  struct Tap {
    Index lowest;
    Ints places;  // negative in the padding
  };

  Cover(const Windows& windows, const Shape& shape) : plane(windows, shape) {
    const Index area = product(plane.sizes), outputs = product(plane.counts);
    require(area > 0 && area < INT32_MAX, "the plane is empty or too large");
    std::vector<int32_t> plain(area), padded(product(plane.padded), -1);
    std::iota(plain.begin(), plain.end(), 0);
    plane.embed(plain.data(), padded.data());
    const Shape offsets = grid_offsets(plane.padded, windows.kernel, windows.dilations);
    const Shape corners = grid_offsets(plane.padded, plane.counts, windows.strides);
    for (Index o = 0; o < outputs;) {
      Outputs& vector = vectors.emplace_back(Outputs{o, 0, Ints{} - 1});
      taps.insert(taps.end(), offsets.size(), Tap{area, Ints{} - 1});
      Tap* own = &taps[taps.size() - offsets.size()];
      const auto fits = [&](Index corner) {
        for (size_t t = 0; t < offsets.size(); ++t) {
          if (padded[corner + offsets[t]] >= own[t].lowest + 2 * kLanes) return false;
        }
        return true;
      };
      for (; o < outputs && vector.count < kLanes && fits(corners[o]); ++o, ++vector.count) {
        for (size_t t = offsets.size(); t-- > 0;) {
          const int32_t place = own[t].places[vector.count] = padded[corners[o] + offsets[t]];
          if (place < 0) continue;
          own[t].lowest = std::min<Index>(own[t].lowest, place);
          vector.fallbacks[vector.count] = place;
        }
        require(vector.fallbacks[vector.count] >= 0, "a window lies wholly in the padding");
      }
    }
  }

  // `room` elements can be read at `x`.
  template <typename T>
  void pool(const T* x, Index room, Numbers maxima, Index* positions) const {
    const Index count = taps.size() / vectors.size();
    const Tap* tap = taps.data();
    for (const Outputs& vector : vectors) {
      Floats largest = splat(-kInfinity);
      Ints winners = vector.fallbacks;
      for (const Tap* end = tap + count; tap < end; ++tap) {
        const Index at = tap->lowest, later = std::min(room, at + kLanes);
        const Floats values = picked(load(x + at, room - at), load(x + later, room - later),
                                     tap->places - static_cast<int32_t>(at));
        const Ints wins = ~(values <= largest) & (largest == largest) & (tap->places >= 0);
        largest = wins ? values : largest;
        winners = wins ? tap->places : winners;
      }
      maxima.put(vector.first, largest, vector.count);
      Index wide[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) wide[lane] = winners[lane];
      copy_row(wide, vector.count, positions + vector.first);
    }
  }

  Plane plane;
  std::vector<Outputs> vectors;
  std::vector<Tap> taps;  // of each vector
};

void max_pooling(Call& call, const Windows& windows, std::shared_ptr<Cover>& cover) {
  const Tensor& input = call.input(0);
  require(input.shape.size() > 2, "the input has the wrong rank");
  if (!cover || cover->plane.sizes != Shape(input.shape.begin() + 2, input.shape.end()))
    cover = std::make_shared<Cover>(windows, input.shape);
  Shape shape = cover->plane.counts;
  const Index planes = product(input.shape, 0, 2), area = product(input.shape, 2),
              outputs = product(shape);
  const Numbers x = Numbers::of(input, planes * area);
  shape.insert(shape.begin(), input.shape.begin(), input.shape.begin() + 2);
  const Numbers maxima = Numbers::output(call, 0, shape, x.is_narrow());
  Index* positions = call.output<Index>(1, shape);
  call.in_ranges(planes, area, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      x.typed([&](const auto* from) {
        cover->pool(from + i * area, (planes - i) * area, maxima + i * outputs,
                    positions + i * outputs);
      });
    }
  });
}

void max_pooling_grad(Call& call, Shape shape, bool narrow) {
  const Tensor& gradient = call.input(0);
  require(gradient.shape.size() > 2, "the gradient has the wrong rank");
  const Index planes = product(gradient.shape, 0, 2), outputs = product(gradient.shape, 2);
  const Index area = product(shape);
  const Numbers g = Numbers::of(gradient, planes * outputs);
  const Index* positions = call.input(1).as<Index>(planes * outputs);
  shape.insert(shape.begin(), gradient.shape.begin(), gradient.shape.begin() + 2);
  const Numbers result = Numbers::output(call, 0, shape, narrow);
  call.in_ranges(planes, area, [&](Index begin, Index end) {
    const Scratch wide(narrow ? area : 0);
    for (Index i = begin; i < end; ++i) {
      require(all_below(positions + i * outputs, outputs, area), "a position is out of range");
      float* to = narrow ? wide.data() : result.floats() + i * area;
      clear(to, area);
      g.typed([&](const auto* from) {
        for (Index o = i * outputs; o < (i + 1) * outputs; ++o)
          to[positions[o]] += as_float(from[o]);
      });
      if (narrow) convert(to, area, static_cast<BFloat16*>(result.data) + i * area);
    }
  });
}

const Operator kOperators[] = {
    {"MaxPooling",
     [](const Attributes& attributes) -> Kernel {
       return [windows = Windows(attributes), cover = std::shared_ptr<Cover>()](
                  Call& call) mutable { max_pooling(call, windows, cover); };
     }},
    {"MaxPoolingGrad",
     [](const Attributes& attributes) -> Kernel {
       return [sizes = attributes.integers("sizes"), narrow = attributes.integer("narrow")](
                  Call& call) { max_pooling_grad(call, sizes, narrow); };
     }},
};

}  // namespace
}  // namespace tilegrad
