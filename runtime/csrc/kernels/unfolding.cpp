// Lays a convolution's windows out as a matrix of [channel, tap] by [image, place], and adds such a
// matrix back into images. The convolution itself is then a product.

#include "bfloat16.h"
#include "windows.h"

namespace tilegrad {
namespace {

// Of a few images' planes of one channel, which are staged one after the other.
struct Unfolding {
  Unfolding(const Windows& windows, const Shape& shape) {
    const Plane plane(windows, shape);
    const Shape ones(windows.kernel.size(), 1);
    const Shape firsts = grid_offsets(plane.padded, windows.kernel, windows.dilations);
    const Shape corners = grid_offsets(plane.padded, plane.counts, windows.strides);
    batch = shape[0], channels = shape[1], area = product(plane.sizes);
    taps = firsts.size(), places = corners.size();
    images = std::clamp<Index>(1024 / places, 1, std::max<Index>(batch, 1)), span = images * places;
    require(images * area < INT32_MAX, "an image is too large");

    std::vector<int32_t> numbers(area), padded(product(plane.padded), -1);
    std::iota(numbers.begin(), numbers.end(), 0);
    plane.embed(numbers.data(), padded.data());
    is_shift = windows.strides == ones && plane.counts == plane.sizes;
    sources.resize(taps * span), shifts.resize(taps), kept.resize(is_shift ? taps * span : 0);
    for (Index tap = 0, at = 0; tap < taps; ++tap) {
      for (Index image = 0; image < images; ++image) {
        for (Index place = 0; place < places; ++place, ++at) {
          const Index source = padded[firsts[tap] + corners[place]];
          sources[at] = source < 0 ? -1 : image * area + source;
          if (is_shift && source >= 0) shifts[tap] = source - place, kept[at] = -1;
        }
      }
    }
  }

  // Calls `action(staged, channel, first image, images)`. A plane's room lies around `staged`.
  template <typename T, typename Action>
  void each(Call& call, const Action& action) const {
    const Index groups = ceil_div(batch, images);
    call.in_ranges(channels * groups, taps * span, [&](Index begin, Index end) {
      const Scratch memory((images + 2) * area);
      clear(memory.data(), ceil_div((images + 2) * area * sizeof(T), sizeof(float)));
      for (Index i = begin; i < end; ++i) {
        const Index first = i % groups * images;
        action(reinterpret_cast<T*>(memory.data()) + area, i / groups, first,
               std::min(images, batch - first));
      }
    });
  }

  Index in_matrix(Index channel, Index tap, Index image) const {
    return ((channel * taps + tap) * batch + image) * places;
  }

  Index batch, channels, area, taps, places, images, span;
  std::vector<int32_t> sources;  // by tap, image and place; -1 in the padding

  bool is_shift;  // whether each tap reads at one distance, which needs no look-ups
  Shape shifts;
  std::vector<int16_t> kept;  // as `sources`: all bits set, or none in the padding
};

void unfold(Call& call, const Unfolding& u) {
  const BFloat16* x = call.input(0).as<BFloat16>(u.batch * u.channels * u.area);
  uint16_t* matrix = call.output<uint16_t>(0, {u.channels * u.taps, u.batch * u.places});
  u.each<uint16_t>(call, [&](uint16_t* staged, Index channel, Index first, Index images) {
    for (Index i = 0; i < images; ++i) {
      const BFloat16* plane = x + ((first + i) * u.channels + channel) * u.area;
      std::memcpy(staged + i * u.area, plane, u.area * sizeof *plane);
    }
    for (Index tap = 0, count = images * u.places; tap < u.taps; ++tap) {
      uint16_t* to = matrix + u.in_matrix(channel, tap, first);
      if (u.is_shift) {
        const uint16_t* from = staged + u.shifts[tap];
        const int16_t* kept = &u.kept[tap * u.span];
        for (Index i = 0; i < count; ++i) to[i] = from[i] & kept[i];
      } else {
        const int32_t* sources = &u.sources[tap * u.span];
#pragma GCC unroll 4
        for (Index i = 0; i < count; ++i) to[i] = staged[sources[i]];
      }
    }
  });
}

void fold(Call& call, const Unfolding& u, const Shape& shape) {
  const float* matrix = call.input(0).as<float>(u.channels * u.taps * u.batch * u.places);
  float* y = call.output<float>(0, shape);
  u.each<float>(call, [&](float* staged, Index channel, Index first, Index images) {
    clear(staged, images * u.area);
    for (Index tap = 0, count = images * u.places; tap < u.taps; ++tap) {
      const float* from = matrix + u.in_matrix(channel, tap, first);
      if (u.is_shift) {
        float* to = staged + u.shifts[tap];
        const int16_t* kept = &u.kept[tap * u.span];
        for (Index i = 0; i < count; ++i) {
          const float term = from[i];
          to[i] += kept[i] ? term : 0;
        }
      } else {
        const int32_t* sources = &u.sources[tap * u.span];
        for (Index i = 0; i < count; ++i) staged[sources[i]] += from[i];
      }
    }
    for (Index i = 0; i < images; ++i)
      std::copy_n(staged + i * u.area, u.area, y + ((first + i) * u.channels + channel) * u.area);
  });
}

const Operator kOperators[] = {
    {"UnfoldWindows",
     [](const Attributes& attributes) -> Kernel {
       return [u = Unfolding(Windows(attributes), attributes.integers("images"))](Call& call) {
         unfold(call, u);
       };
     }},
    {"FoldWindows",
     [](const Attributes& attributes) -> Kernel {
       const Shape shape = attributes.integers("images");
       return [=, u = Unfolding(Windows(attributes), shape)](Call& call) { fold(call, u, shape); };
     }},
};

}  // namespace
}  // namespace tilegrad
