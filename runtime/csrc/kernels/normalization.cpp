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

struct Layout {
  explicit Layout(const Attributes& attributes) : epsilon(attributes.real("epsilon")) {
    const Shape sizes = attributes.integers("sizes");
    require(sizes.size() == 5 && *std::min_element(sizes.begin(), sizes.end()) >= 0,
            "the sizes are invalid");
    outer = sizes[0], sets = sizes[1], channels = sizes[2], inner = sizes[3], period = sizes[4];
    row = channels * inner, count = outer * row;
    is_layer = inner == 1 && outer == 1 && period == 1;
  }

  // Calls `visit(offset, scale's position)` for each run of `inner` elements of a set.
  template <typename Visit>
  void each_run(Index set, const Visit& visit) const {
    for (Index o = 0; o < outer; ++o) {
      for (Index c = 0; c < channels; ++c)
        visit((o * sets + set) * row + c * inner, set % period * channels + c);
    }
  }

  Moments moments_of(const float* x, Index set) const {
    const auto average = [&](float center, const auto& term) {
      double sum = 0;
      for (Index o = 0; o < outer; ++o) {
        sum += sum_over(row, [=, from = x + (o * sets + set) * row](Index i, Index left) {
          return term(load(from + i, left, center) - center);
        });
      }
      return sum / count;
    };
    const auto plain = [](Floats offset) { return offset; };
    const auto squared = [](Floats offset) { return offset * offset; };
    float mean = average(0, plain), variance = average(mean, squared);
    if (mean * mean > 16 * variance) {  // the mean's rounding error would show beside the spread
      mean += average(mean, plain);
      variance = average(mean, squared);
    }
    return {mean, variance, 1 / std::sqrt(variance + epsilon)};
  }

  float epsilon;
  Index outer, sets, channels, inner, period, row, count;
  bool is_layer;  // each set is one row, which the scale runs along
};

// A fourth operand is added to the result, before that is rectified.
void normalize(Call& call, const Layout& l, const Shape& statistics, bool rectifies) {
  const Tensor input = call.input(0);
  require(product(statistics) == l.sets, "the statistics have the wrong size");
  const float* x = input.as<float>(l.sets * l.count);
  const float* scale = call.input(1).as<float>(l.period * l.channels);
  const float* bias = call.input(2).as<float>(l.period * l.channels);
  float *y = call.output<float>(0, input.shape), *means = call.output<float>(1, statistics);
  float* variances = call.output<float>(2, statistics);
  const float* addend = call.input_count() > 3 ? call.input(3).as<float>(input.size()) : nullptr;
  const auto finished = [=](Floats result, Index at, Index left) {
    if (addend) result += load(addend + at, left);
    return rectifies ? relu(result) : result;
  };
  call.in_ranges(l.sets, l.count, [&](Index begin, Index end) {
    for (Index set = begin; set < end; ++set) {
      const Moments m = l.moments_of(x, set);
      means[set] = m.mean, variances[set] = m.variance;
      if (!l.count) continue;
      if (l.is_layer) {
        fill_row(y + set * l.row, l.row, [=, from = x + set * l.row](Index i, Index left) {
          const Floats normalized = (load(from + i, left) - m.mean) * m.reciprocal;
          return finished(normalized * load(scale + i, left) + load(bias + i, left),
                          set * l.row + i, left);
        });
        continue;
      }
      l.each_run(set, [&](Index at, Index k) {
        fill_row(y + at, l.inner,
                 [=, factor = m.reciprocal * scale[k], shift = bias[k]](Index i, Index left) {
                   return finished((load(x + at + i, left) - m.mean) * factor + shift, at + i,
                                   left);
                 });
      });
    }
  });
}

struct Gradients {
  const float *g, *x, *scale;
  float* of_x;
};

// These two add a set's share of the scale's and the bias's gradients to the sums that they get.
void of_layer(const Layout& l, const Gradients& all, Index set, float* of_scale, float* of_bias) {
  const Moments m = l.moments_of(all.x, set);
  const float *g = all.g + set * l.row, *x = all.x + set * l.row, *scale = all.scale;
  const auto normalized = [=](Index i, Index left) {
    return (load(x + i, left, m.mean) - m.mean) * m.reciprocal;
  };
  const auto scaled = [=](Index i, Index left) {
    return load(g + i, left) * load(scale + i, left);
  };
  const float mean = sum_over(l.row, scaled) / l.count;
  const float slope =
      sum_over(l.row, [=](Index i, Index left) { return scaled(i, left) * normalized(i, left); }) /
      l.count;
  fill_row(all.of_x + set * l.row, l.row, [=](Index i, Index left) {
    store(of_scale + i, load(of_scale + i, left) + load(g + i, left) * normalized(i, left), left);
    store(of_bias + i, load(of_bias + i, left) + load(g + i, left), left);
    return (scaled(i, left) - mean - normalized(i, left) * slope) * m.reciprocal;
  });
}

void of_channels(const Layout& l, const Gradients& all, Index set, float* of_scale,
                 float* of_bias) {
  const Moments m = l.moments_of(all.x, set);
  const float *g = all.g, *x = all.x;
  double sum = 0, moment = 0;
  l.each_run(set, [&](Index at, Index k) {
    const double plain = row_sum(g + at, l.inner);
    const double weighted =
        m.reciprocal * sum_over(l.inner, [=](Index i, Index left) {
          return load(g + at + i, left) * (load(x + at + i, left, m.mean) - m.mean);
        });
    of_scale[k] += weighted, of_bias[k] += plain;
    sum += plain * all.scale[k], moment += weighted * all.scale[k];
  });
  const float mean = sum / l.count, slope = moment / l.count * m.reciprocal;
  l.each_run(set, [&](Index at, Index k) {
    fill_row(all.of_x + at, l.inner, [=, factor = all.scale[k]](Index i, Index left) {
      return (load(g + at + i, left) * factor - mean - (load(x + at + i, left) - m.mean) * slope) *
             m.reciprocal;
    });
  });
}

void normalization_gradients(Call& call, const Layout& l) {
  const Tensor gradient = call.input(0), scale = call.input(2);
  const Index size = l.sets * l.count, weights = l.period * l.channels;
  const Gradients all{gradient.as<float>(size), call.input(1).as<float>(size),
                      scale.as<float>(weights), call.output<float>(0, gradient.shape)};
  float *of_scale = call.output<float>(1, scale.shape),
        *of_bias = call.output<float>(2, scale.shape);
  if (!size) return clear(of_scale, weights), clear(of_bias, weights);
  // Each task has sums of its own, so the result doesn't depend on the number of threads.
  const Index tasks = std::clamp<Index>(size / 16384, 1, std::min<Index>(l.sets, 16));
  const Index step = round_up(2 * weights, 16);
  const Scratch of_tasks(tasks * step);
  float* sums = of_tasks.data();
  call.parallel(tasks, [&](Index task) {
    float* own = sums + task * step;
    std::fill_n(own, step, 0.0f);
    for (Index set = task * l.sets / tasks; set < (task + 1) * l.sets / tasks; ++set) {
      (l.is_layer ? of_layer : of_channels)(l, all, set, own, own + weights);
    }
  });
  for (Index task = 1; task < tasks; ++task) {
    for (Index i = 0; i < step; ++i) sums[i] += sums[task * step + i];
  }
  std::copy_n(sums, weights, of_scale), std::copy_n(sums + weights, weights, of_bias);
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
