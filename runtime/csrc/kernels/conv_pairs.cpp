// Convolution for vector instructions that multiply pairs of bfloat16. The image is staged as words
// that hold such a pair, and each is broadcast from where it lies, so no window is ever gathered.
// A vector holds neighbouring filters. A pair is two channels, or for the gradient two images.

#include "convolution.h"
#include "functions.h"
#include "multiplier.h"
#include "transposing.h"

namespace tilegrad {
namespace {

constexpr Index kWidth = PairTile::kColumns, kHeight = 8 * PairTile::kRows;  // of a task's sums
constexpr Index kBlock = 96;  // words in depth, which keep the right operand in the first cache
constexpr Index kChannels = 16, kPlaces = 128;  // that are packed at once
constexpr Index kEnoughTasks = 32, kLeastSlice = 16 * kBlock;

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

// Its left operand's word [row][k] lies at `rows[row] + offsets[k]`. The right one is
// [panel of filters][k][filter].
struct Indirect {
  // Calls `finish(slice, filter, filters, row, count, sums)`, with those as [filter][kHeight].
  template <typename Finish>
  void run(Call& call, Index slices, const Finish& finish) const {
    const Index depth = offsets.size(), bands = ceil_div(rows.size(), kHeight);
    const Index tasks = ceil_div(filters, kWidth) * slices * bands;
    call.in_ranges(tasks, kHeight * kWidth * ceil_div(depth, slices), [&](Index begin, Index end) {
      alignas(Floats) float sums[kHeight * kWidth], by_filter[kWidth * kHeight];
      for (Index task = begin; task < end; ++task) {
        const Index panel = task / bands / slices, slice = task / bands % slices;
        const Index row = task % bands * kHeight,
                    count = std::min<Index>(kHeight, rows.size() - row);
        const Index width = std::min(kWidth, filters - panel * kWidth);
        const Index first = slice * depth / slices, last = (slice + 1) * depth / slices;
        for (Index k = first; k == first || k < last; k += kBlock)
          add(row, count, width, panel, k, std::min(kBlock, last - k), sums, k > first);
        transpose(sums, kWidth, count, width, by_filter, kHeight, round_up(count, kLanes));
        finish(slice, panel * kWidth, width, row, count, by_filter);
      }
    });
  }

  void add(Index row, Index count, Index width, Index panel, Index k, Index length, float* sums,
           bool adds) const {
    PairTile tile{{}, offsets.data() + k, length, right + panel * panel_step + k * kWidth, width};
    const Index each = ceil_div(length, ceil_div(count, PairTile::kRows));
    for (Index i = 0; i < count; i += PairTile::kRows) {
      for (Index j = 0; j < PairTile::kRows; ++j)
        tile.rows[j] = left + rows[row + std::min(i + j, count - 1)];
      tile.ahead = tile.right + (length + i / PairTile::kRows * each) * kWidth;
      Multiplier::rounding().multiply_pairs(tile, sums + i * kWidth, adds);
    }
  }

  const float* left;
  const Shape &rows, &offsets;
  const float* right;
  Index panel_step, filters;
};

// Each panel is [part][pair of channels][the part's taps][filter].
void pack_weights(Call& call, const Convolution& c, Index pairs, float* to) {
  const Index blocks = ceil_div(c.depth, kChannels), of_channel = c.taps * kWidth;
  const Index tasks = ceil_div(c.filters, kWidth) * blocks;
  call.in_ranges(tasks, kChannels * of_channel, [&](Index begin, Index end) {
    const Scratch room(kChannels * of_channel);
    c.w.typed([&](auto* w) {
      auto* flipped = reinterpret_cast<decltype(w)>(room.data());  // [channel][tap][filter]
      for (Index task = begin; task < end; ++task) {
        const Index filter = task / blocks * kWidth, width = std::min(kWidth, c.filters - filter);
        const Index first = task % blocks * kChannels, count = std::min(kChannels, c.depth - first);
        if (!c.transposed) {
          transpose(w + (filter * c.depth + first) * c.taps, c.depth * c.taps, width,
                    count * c.taps, flipped, kWidth, kWidth);
        }
        for (Index i = 0; c.transposed && i < count; ++i) {
          transpose(w + ((first + i) * c.filters + filter) * c.taps, c.taps, width, c.taps,
                    flipped + i * of_channel, kWidth, kWidth);
        }
        float* start = to + task / blocks * pairs * of_channel;
        for (const Part& part : c.plan.parts) {
          float* next = start + first / 2 * part.taps.size() * kWidth;
          for (Index i = 0; i < count; i += 2) {
            for (const Index tap : part.taps) {
              const auto* own = flipped + i * of_channel + tap * kWidth;
              pair_up(own, i + 1 < count ? own + of_channel : nullptr, kWidth, next);
              next += kWidth;
            }
          }
          start += pairs * part.taps.size() * kWidth;
        }
      }
    });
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
    const Index channel = i % pairs * 2, plane = i / pairs * c.depth + channel;
    return {plane, channel + 1 < c.depth ? plane + 1 : -1};
  };
  stage_pairs(call, c, c.batch * pairs, planes, images.data());
  pack_weights(call, c, pairs, weights.data());
  const float* right = weights.data();
  for (const Part& part : c.plan.parts) {
    const Shape rows = repeated(part.sources, c.batch, pairs * c.plan.staged),
                offsets(part.offsets.begin(), part.offsets.begin() + pairs * part.taps.size());
    const ByFilter result(c, part);
    Indirect{images.data(), rows, offsets, right, of_panel, c.filters}.run(
        call, 1, [&](Index, Index filter, Index width, Index row, Index count, const float* sums) {
          result.operand.scatter(filter, row, width, count, [&](Index i, Index j, Index lanes) {
            const Floats sum = load(sums + i * kHeight + j, lanes);
            return c.bias.data ? sum + c.bias.get(filter + i, 1)[0] : sum;
          });
        });
    right += offsets.size() * kWidth;
  }
  return true;
}

// A small weight is summed in slices, whose number depends on the sizes alone.
bool weight_gradient_in_pairs(Call& call, const Convolution& c) {
  if (!suits(c) || !pairs_well(c.batch)) return false;
  const Index pairs = ceil_div(c.batch, 2), panels = ceil_div(c.filters, kWidth);
  const Index depth = pairs * c.plane, length = c.depth * c.taps, size = c.filters * length;
  const Index wanted = kEnoughTasks / (panels * ceil_div(length, kHeight));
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
  const Shape offsets = repeated(part.sources, pairs, c.depth * c.plan.staged);
  const Numbers to = slices > 1 ? Numbers{parts.data()} : c.w;
  Indirect{images.data(), part.offsets, offsets, gradient.data(), depth * kWidth, c.filters}.run(
      call, slices,
      [&](Index slice, Index filter, Index width, Index row, Index count, const float* sums) {
        for (Index i = 0; i < width; ++i) {
          const Numbers own = to + (slice * size + (filter + i) * length + row);
          each_vector(count,
                      [&](Index j, Index left) { own.put(j, load(sums + i * kHeight + j), left); });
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
