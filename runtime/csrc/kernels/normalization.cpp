// Batch, group and layer normalization, and their gradients.
//
// The input is [outer, sets, channels, inner]. Each set has its own statistics, and the scale is
// [period, channels], where set s takes row s % period.

#include <cmath>

#include "functions.h"

namespace tilegrad {
namespace {

struct Moments {
  float mean, variance, reciprocal;
};

constexpr Index kTogether = 16;  // short sets, whose sums need not wait for each other

struct Layout {
  explicit Layout(const Attributes& attributes)
      : epsilon(attributes.real("epsilon")), narrow(attributes.integer("narrow")) {
    const Shape sizes = attributes.integers("sizes");
    require(sizes.size() == 5 && *std::min_element(sizes.begin(), sizes.end()) >= 0,
            "the sizes are invalid");
    outer = sizes[0], sets = sizes[1], channels = sizes[2], inner = sizes[3], period = sizes[4];
    row = channels * inner, count = outer * row;
    is_layer = inner == 1 && outer == 1 && period == 1;
    together = std::clamp<Index>(2048 / std::max<Index>(count, 1), 1, kTogether);
  }

  // Calls `visit(offset, scale's position)` for each run of `inner` elements of a set.
  template <typename Visit>
  void each_run(Index set, const Visit& visit) const {
    for (Index o = 0; o < outer; ++o) {
      for (Index c = 0; c < channels; ++c)
        visit((o * sets + set) * row + c * inner, set % period * channels + c);
    }
  }

  // Calls `visit(first set, count, their moments)` for a few sets at a time.
  template <typename Visit>
  void with_moments(Numbers x, Index begin, Index end, const Visit& visit) const {
    const auto average = [&](Index set, float center, const auto& term) {
      double sum = 0;
      for (Index o = 0; o < outer; ++o) {
        sum += sum_over(row, [=, from = x + (o * sets + set) * row](Index i, Index left) {
          return term(from.get(i, left, center) - center);
        });
      }
      return sum / count;
    };
    const auto plain = [](Floats offset) { return offset; };
    const auto squared = [](Floats offset) { return offset * offset; };
    for (Index first = begin; first < end; first += together) {
      const Index number = std::min(together, end - first);
      Moments all[kTogether];
      for (Index i = 0; i < number; ++i) all[i].mean = average(first + i, 0, plain);
      for (Index i = 0; i < number; ++i) all[i].variance = average(first + i, all[i].mean, squared);
      for (Index i = 0; i < number; ++i) {
        auto& [mean, variance, reciprocal] = all[i];
        if (mean * mean > 16 * variance) {  // the mean's rounding would show beside the spread
          mean += average(first + i, mean, plain);
          variance = average(first + i, mean, squared);
        }
        reciprocal = 1 / std::sqrt(variance + epsilon);
      }
      visit(first, number, all);
    }
  }

  // Of the sets that come next, while these are written.
  void prefetch(Numbers x, Index at) const {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(x.data) +
                                               (at + together * row) * x.width()),
                       0, 2);
  }

  float epsilon;
  bool narrow;  // the first result
  Index outer, sets, channels, inner, period, row, count, together;
  bool is_layer;  // each set is one row, which the scale runs along
};

// A fourth operand is added to the result, before that is rectified.
void normalize(Call& call, const Layout& l, const Shape& statistics, bool rectifies) {
  const Tensor& input = call.input(0);
  require(product(statistics) == l.sets, "the statistics have the wrong size");
  const Numbers x = Numbers::of(input, l.sets * l.count);
  const float* scale = call.input(1).as<float>(l.period * l.channels);
  const float* bias = call.input(2).as<float>(l.period * l.channels);
  const Numbers y = Numbers::output(call, 0, input.shape, l.narrow);
  float *means = call.output<float>(1, statistics), *variances = call.output<float>(2, statistics);
  const float* addend = call.input_count() > 3 ? call.input(3).as<float>(input.size()) : nullptr;
  const auto finish = [=](Floats result, Index at, Index left) {
    if (addend) result += load(addend + at, left);
    y.put(at, rectifies ? relu(result) : result, left), l.prefetch(x, at);
  };
  const auto write = [&](Index set, Moments m) {
    means[set] = m.mean, variances[set] = m.variance;
    if (l.is_layer) {
      return each_vector(l.row, [=, at = set * l.row](Index i, Index left) {
        const Floats normalized = (x.get(at + i, left) - m.mean) * m.reciprocal;
        finish(normalized * load(scale + i, left) + load(bias + i, left), at + i, left);
      });
    }
    l.each_run(set, [&](Index at, Index k) {
      each_vector(l.inner,
                  [=, factor = m.reciprocal * scale[k], shift = bias[k]](Index i, Index left) {
                    finish((x.get(at + i, left) - m.mean) * factor + shift, at + i, left);
                  });
    });
  };
  call.in_ranges(l.sets, l.count, [&](Index begin, Index end) {
    l.with_moments(x, begin, end, [&](Index first, Index count, const Moments* moments) {
      for (Index i = 0; i < count; ++i) write(first + i, moments[i]);
    });
  });
}

// Its methods add some sets' share of the scale's and the bias's gradients to its sums.
struct Gradients {
  void of_layers(Index first, Index count, const Moments* moments) const {
    const auto normalized = [=, from = x, row = l.row](Index n) {
      return [m = moments[n], own = from + (first + n) * row](Index i, Index left) {
        return (own.get(i, left, m.mean) - m.mean) * m.reciprocal;
      };
    };
    const auto scaled = [=, from = g, factors = scale, row = l.row](Index n) {
      return [factors, own = from + (first + n) * row](Index i, Index left) {
        return own.get(i, left) * load(factors + i, left);
      };
    };
    float means[kTogether], slopes[kTogether];
    for (Index n = 0; n < count; ++n) {
      means[n] = sum_over(l.row, scaled(n)) / l.count;
      slopes[n] = sum_over(l.row, [a = scaled(n), b = normalized(n)](
                                      Index i, Index left) { return a(i, left) * b(i, left); }) /
                  l.count;
    }
    const Gradients own = *this;  // which no store can change
    each_vector(l.row, [&](Index i, Index left) {
      Floats weighted{}, plain{};
      for (Index n = 0, at = first * own.l.row + i; n < count; ++n, at += own.l.row) {
        const Floats slope = own.g.get(at, left), place = normalized(n)(i, left);
        weighted += slope * place, plain += slope;
        own.of_x.put(
            at, (scaled(n)(i, left) - means[n] - place * slopes[n]) * moments[n].reciprocal, left);
        own.l.prefetch(own.x, at), own.l.prefetch(own.g, at);
      }
      store(own.of_scale + i, load(own.of_scale + i, left) + weighted, left);
      store(own.of_bias + i, load(own.of_bias + i, left) + plain, left);
    });
  }

  void of_channels(Index set, Moments m) const {
    const Gradients own = *this;
    double sum = 0, moment = 0;
    l.each_run(set, [&](Index at, Index k) {
      const double plain =
          sum_over(l.inner, [&](Index i, Index left) { return own.g.get(at + i, left); });
      const double weighted =
          m.reciprocal * sum_over(l.inner, [&](Index i, Index left) {
            return own.g.get(at + i, left) * (own.x.get(at + i, left, m.mean) - m.mean);
          });
      of_scale[k] += weighted, of_bias[k] += plain;
      sum += plain * scale[k], moment += weighted * scale[k];
    });
    const float mean = sum / l.count, slope = moment / l.count * m.reciprocal;
    l.each_run(set, [&](Index at, Index k) {
      each_vector(l.inner, [&, factor = scale[k]](Index i, Index left) {
        const Floats centered = own.x.get(at + i, left) - m.mean;
        own.of_x.put(at + i,
                     (own.g.get(at + i, left) * factor - mean - centered * slope) * m.reciprocal,
                     left);
        own.l.prefetch(own.x, at + i), own.l.prefetch(own.g, at + i);
      });
    });
  }

  Layout l;
  Numbers g, x, of_x;
  const float* scale;
  float *of_scale, *of_bias;
};

void normalization_gradients(Call& call, const Layout& l) {
  const Tensor &gradient = call.input(0), &scale = call.input(2);
  const Index size = l.sets * l.count, weights = l.period * l.channels;
  const Gradients all{l,
                      Numbers::of(gradient, size),
                      Numbers::of(call.input(1), size),
                      Numbers::output(call, 0, gradient.shape, l.narrow),
                      scale.as<float>(weights),
                      call.output<float>(1, scale.shape),
                      call.output<float>(2, scale.shape)};
  if (!size) return clear(all.of_scale, weights), clear(all.of_bias, weights);
  // Each task has sums of its own, so the result doesn't depend on the number of threads.
  const Index tasks = std::clamp<Index>(size / 16384, 1, std::min<Index>(l.sets, 64));
  const Index step = round_up(2 * weights, 16);
  const Scratch of_tasks(tasks * step);
  float* sums = of_tasks.data();
  call.parallel(tasks, [&](Index task) {
    Gradients own = all;
    own.of_scale = sums + task * step, own.of_bias = own.of_scale + weights;
    clear(own.of_scale, step);
    l.with_moments(own.x, task * l.sets / tasks, (task + 1) * l.sets / tasks,
                   [&](Index first, Index count, const Moments* moments) {
                     if (l.is_layer) return own.of_layers(first, count, moments);
                     for (Index i = 0; i < count; ++i) own.of_channels(first + i, moments[i]);
                   });
  });
  for (Index task = 1; task < tasks; ++task) {
    for (Index i = 0; i < step; ++i) sums[i] += sums[task * step + i];
  }
  std::copy_n(sums, weights, all.of_scale), std::copy_n(sums + weights, weights, all.of_bias);
}

const Operator kOperators[] = {
    {"Normalization",
     [](const Attributes& attributes) -> Kernel {
       return [layout = Layout(attributes), shape = attributes.integers("statistics"),
               rectifies = attributes.integer("rectifies")](Call& call) {
         normalize(call, layout, shape, rectifies);
       };
     }},
    {"NormalizationBackward",
     [](const Attributes& attributes) -> Kernel {
       return [layout = Layout(attributes)](Call& call) { normalization_gradients(call, layout); };
     }},
};

}  // namespace
}  // namespace tilegrad
