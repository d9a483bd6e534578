// Convolution for vector instructions that multiply pairs of bfloat16. The image is staged as words
// that hold such a pair, and each is broadcast from where it lies, so no window is ever gathered.
// A vector holds neighbouring filters. A pair is two channels, half of them apart, or for the
// gradient two images.

#include "convolution.h"
#include "functions.h"
#include "indirect.h"

namespace tilegrad {
namespace {

constexpr Index kWidth = Indirect::kWidth;
constexpr Index kPairs = 32, kPlaces = 128;  // that are packed at once
constexpr Index kEnoughTasks = 32;
constexpr Index kLeastSlice = 1536;  // words in depth, to be worth adding one more partial sum

// Without a partner, the other half is zero.
template <typename T>
void pair_up(const T* first, const T* second, Index count, float* to) {
  const auto bits = [](const T* from, Index left) {
    return Words(std::is_same_v<T, float> ? rounded(load(from, left)) : load(from, left));
  };
  each_vector(count, [&](Index i, Index left) {
    store(to + i, Floats(bits(first + i, left) >> 16 | (second ? bits(second + i, left) : Words{})),
          left);
  });
}

// `planes(i)` gives the numbers of two planes of the input, of which the second may be -1.
template <typename Planes>
void stage_pairs(Call& call, const Convolution& c, Index count, const Planes& planes, float* to) {
  call.in_ranges(count, c.plan.staged, [&](Index begin, Index end) {
    const Scratch words(c.area);
    for (Index i = begin; i < end; ++i) {
      const std::pair<Index, Index> both = planes(i);
      c.x.typed([&](auto* x) {
        pair_up(x + both.first * c.area, both.second < 0 ? nullptr : x + both.second * c.area,
                c.area, words.data());
      });
      clear(to + i * c.plan.staged, c.plan.staged);
      c.plan.stage(words.data(), to + i * c.plan.staged);
    }
  });
}

// Of `count` pairs from `first` on, as [pair][tap][filter].
template <typename T>
void pair_weights(const Convolution& c, const T* w, Index filter, Index first, Index count,
                  float* to) {
  const Index by_filter = c.taps * (c.transposed ? 1 : c.depth),
              by_channel = c.taps * (c.transposed ? c.filters : 1);
  const Index partner = ceil_div(c.depth, 2) * by_channel,
              whole = std::min(count, c.depth / 2 - first);
  const Index width = std::min(kWidth, c.filters - filter), length = count * c.taps;
  const Scratch words(std::max(kWidth * c.taps, kLanes * length));
  const auto pair = [&](const T* own, Index size, Index paired, Index later, float* place) {
    for (Index i = 0; i < size; i += kLanes)
      prefetch(own, later + i), prefetch(own, later + partner + i);
    if (paired) pair_up(own, own + partner, paired, place);
    pair_up<T>(own + paired, nullptr, size - paired, place + paired);
  };
  w += filter * by_filter + first * by_channel;
  for (Index i = 0; c.transposed && i < count; ++i) {
    pair(w + i * by_channel, width * c.taps, i < whole ? width * c.taps : 0, by_channel,
         words.data());
    transpose(words.data(), c.taps, width, c.taps, to + i * c.taps * kWidth, kWidth, kWidth);
  }
  for (Index f = 0; !c.transposed && f < width; f += kLanes) {
    const Index lanes = std::min<Index>(kLanes, width - f);
    for (Index i = 0; i < lanes; ++i)
      pair(w + (f + i) * by_filter, length, whole * c.taps, 2 * by_filter,
           words.data() + i * length);
    transpose(words.data(), length, lanes, length, to + f, kWidth, kLanes);
  }
}

// Each panel is [part][pair of channels][the part's taps][filter].
void pack_weights(Call& call, const Convolution& c, Index pairs, float* to) {
  const Index blocks = ceil_div(pairs, kPairs), of_pair = c.taps * kWidth;
  const bool is_in_order = c.plan.parts[0].taps.size() == static_cast<size_t>(c.taps);
  call.in_ranges(
      ceil_div(c.filters, kWidth) * blocks, 2 * kPairs * of_pair, [&](Index begin, Index end) {
        const Scratch unordered(is_in_order ? 0 : kPairs * of_pair);
        for (Index task = begin; task < end; ++task) {
          const Index first = task % blocks * kPairs, count = std::min(kPairs, pairs - first);
          float* start = to + task / blocks * pairs * of_pair;
          float* flipped = is_in_order ? start + first * of_pair : unordered.data();
          c.w.typed(
              [&](auto* w) { pair_weights(c, w, task / blocks * kWidth, first, count, flipped); });
          if (is_in_order) continue;
          for (const Part& part : c.plan.parts) {
            float* next = start + first * part.taps.size() * kWidth;
            for (Index i = 0; i < count * c.taps; i += c.taps) {
              for (const Index tap : part.taps)
                next = std::copy_n(flipped + (i + tap) * kWidth, kWidth, next);
            }
            start += pairs * part.taps.size() * kWidth;
          }
        }
      });
}

// Each panel is [pair of images][place][filter].
void pack_gradient(Call& call, const Convolution& c, Index pairs, float* to) {
  const Index tasks = ceil_div(c.filters, kWidth) * pairs;
  call.in_ranges(tasks, c.plane * kWidth, [&](Index begin, Index end) {
    alignas(Floats) float words[kWidth * kPlaces];
    for (Index task = begin; task < end; ++task) {
      const Index filter = task / pairs * kWidth, width = std::min(kWidth, c.filters - filter);
      const Index image = task % pairs * 2, of_image = c.filters * c.plane;
      for (Index place = 0; place < c.plane; place += kPlaces) {
        const Index count = std::min(kPlaces, c.plane - place);
        c.y.typed([&](auto* g) {
          for (Index i = 0; i < width; ++i) {
            const auto* own = g + image * of_image + (filter + i) * c.plane + place;
            pair_up(own, image + 1 < c.batch ? own + of_image : nullptr, count,
                    words + i * kPlaces);
          }
        });
        transpose(words, kPlaces, width, count, to + (task * c.plane + place) * kWidth, kWidth,
                  kWidth);
      }
    }
  });
}

// Pairing up an odd number wastes part of the work.
bool pairs_well(Index count) { return count % 2 == 0 || count > 2; }

bool suits(const Convolution& c) {
  const bool is_wide = c.filters >= kWidth / 2;
  return c.rounds && Multiplier::rounding().takes_pairs() && c.groups == 1 && c.taps > 1 && is_wide;
}

}  // namespace

bool convolve_in_pairs(Call& call, const Convolution& c) {
  if (!suits(c) || !pairs_well(c.depth)) return false;
  const Index pairs = ceil_div(c.depth, 2), of_panel = pairs * c.taps * kWidth;
  const Scratch images(c.batch * pairs * c.plan.staged);
  const Scratch weights(ceil_div(c.filters, kWidth) * of_panel);
  const auto planes = [&](Index i) -> std::pair<Index, Index> {
    const Index channel = i % pairs, plane = i / pairs * c.depth + channel;
    return {plane, channel + pairs < c.depth ? plane + pairs : -1};
  };
  stage_pairs(call, c, c.batch * pairs, planes, images.data());
  pack_weights(call, c, pairs, weights.data());
  const float* right = weights.data();
  for (const Part& part : c.plan.parts) {
    const Places rows{part.sources.data(), static_cast<Index>(part.sources.size()), c.batch,
                      pairs * c.plan.staged};
    const Places depth{part.offsets.data(), static_cast<Index>(part.taps.size()), pairs,
                       c.plan.staged};
    const ByFilter result(c, part);
    Indirect(c.plan, images.data(), rows, depth)
        .run(call, right, of_panel, c.filters, 1,
             [&](Index, Index filter, Index width, Index row, Index count, const float* sums,
                 Index step) {
               result.operand.scatter(
                   filter, row, width, count, [&](Index i, Index j, Index lanes) {
                     const Floats sum = load(sums + i * step + j, lanes);
                     return c.bias.data ? sum + c.bias.get(filter + i, 1)[0] : sum;
                   });
             });
    right += depth.size() * kWidth;
  }
  return true;
}

// A small weight is summed in slices, whose number depends on the sizes alone.
bool weight_gradient_in_pairs(Call& call, const Convolution& c) {
  if (!suits(c) || !pairs_well(c.batch)) return false;
  const Index pairs = ceil_div(c.batch, 2), panels = ceil_div(c.filters, kWidth);
  const Index depth = pairs * c.plane, length = c.depth * c.taps, size = c.filters * length;
  const Index wanted = kEnoughTasks / (panels * ceil_div(length, Indirect::kLeastHeight));
  const Index slices = std::max<Index>(std::min(wanted, depth / kLeastSlice), 1);
  const Scratch images(pairs * c.depth * c.plan.staged), gradient(panels * depth * kWidth);
  const Scratch parts(slices > 1 ? slices * size : 0);
  const auto planes = [&](Index i) -> std::pair<Index, Index> {
    const Index image = i / c.depth * 2, plane = image * c.depth + i % c.depth;
    return {plane, image + 1 < c.batch ? plane + c.depth : -1};
  };
  stage_pairs(call, c, pairs * c.depth, planes, images.data());
  pack_gradient(call, c, pairs, gradient.data());
  const Part& part = c.plan.parts[0];
  const Places rows{part.offsets.data(), c.taps, c.depth, c.plan.staged};
  const Places places{part.sources.data(), c.plane, pairs, c.depth * c.plan.staged};
  const Numbers to = slices > 1 ? Numbers{parts.data()} : c.w;
  Indirect(c.plan, images.data(), rows, places)
      .run(call, gradient.data(), depth * kWidth, c.filters, slices,
           [&](Index slice, Index filter, Index width, Index row, Index count, const float* sums,
               Index step) {
             for (Index i = 0; i < width; ++i) {
               const Numbers own = to + (slice * size + (filter + i) * length + row);
               each_vector(count, [&](Index j, Index left) {
                 own.put(j, load(sums + i * step + j), left);
               });
             }
           });
  each_vector(slices > 1 ? size : 0, [&](Index j, Index left) {
    Floats sum{};
    for (Index slice = 0; slice < slices; ++slice)
      sum += load(parts.data() + slice * size + j, left);
    c.w.put(j, sum, left);
  });
  return true;
}

}  // namespace tilegrad
