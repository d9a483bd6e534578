// The norms' operators, and batch and group normalization with their gradients.

#include "normalization.h"

namespace tilegrad {
namespace {

// Calls `visit(offset in the tensor, offset by channel, scale's position)` for each run of a set.
template <typename Visit>
void each_run(const NormLayout& l, Index set, const Visit& visit) {
  for (Index o = 0; o < l.outer; ++o) {
    for (Index c = 0; c < l.channels; ++c) {
      visit(((o * l.sets + set) * l.channels + c) * l.inner, (c * l.outer + o) * l.inner,
            set % l.period * l.channels + c);
    }
  }
}

// A set as floats, by channel. A batch's runs lie so far apart that they collide in the cache.
class Gathered {
 public:
  Gathered(const NormLayout& l, Numbers all, Index set)
      : is_in_place_(l.outer == 1 && !all.is_narrow()),
        memory_(is_in_place_ ? 0 : l.count),
        data(is_in_place_ ? all.floats() + set * l.count : memory_.data()) {
    if (is_in_place_) return;
    all.typed([&](const auto* from) {
      each_run(l, set, [&](Index at, Index to, Index) { convert(from + at, l.inner, data + to); });
    });
  }

 private:
  bool is_in_place_;
  Scratch memory_;

 public:
  float* const data;
};

Moments moments_of(const NormLayout& l, const float* x) {
  return {l.epsilon, [&](Floats centers, const auto& term) {
            const double sum = sum_over(l.count, [=](Index i, Index left) {
              return term(load(x + i, left, centers[0]) - centers);
            });
            return splat(sum / l.count);
          }};
}

void normalize_set(const NormLayout& l, Normalizing all, Index set) {
  const Gathered input(l, all.x, set);
  const Moments m = moments_of(l, input.data);
  all.means[set] = m.mean[0], all.variances[set] = m.variance[0];
  each_run(l, set, [&, next = l.channels * l.inner](Index at, Index own, Index k) {
    const Floats mean = m.mean, factor = m.reciprocal * all.scale[k], shift = splat(all.bias[k]);
    each_vector(l.inner, [=, x = input.data + own](Index i, Index left) {
      all.finish((load(x + i, left) - mean) * factor + shift, at + i, left);
      all.x.prefetch(at + i + next);
    });
  });
}

void gradients_of_set(const NormLayout& l, NormGradients all, Index set) {
  const Gathered input(l, all.x, set), gradient(l, all.g, set);
  const Moments m = moments_of(l, input.data);
  const Index length = l.outer * l.inner;
  double sum = 0, moment = 0;
  for (Index c = 0, k = set % l.period * l.channels; c < l.channels; ++c, ++k) {
    const float *x = input.data + c * length, *g = gradient.data + c * length, mean = m.mean[0];
    const double plain = row_sum(g, length);
    const double weighted = m.reciprocal[0] * sum_over(length, [=](Index i, Index left) {
                              return load(g + i, left) * (load(x + i, left, mean) - mean);
                            });
    all.of_scale[k] += weighted, all.of_bias[k] += plain;
    sum += plain * all.scale[k], moment += weighted * all.scale[k];
  }
  const float mean = sum / l.count, slope = moment / l.count * m.reciprocal[0];
  each_run(l, set, [&, next = l.channels * l.inner](Index at, Index own, Index k) {
    const float *x = input.data + own, *g = gradient.data + own, factor = all.scale[k];
    each_vector(l.inner, [=](Index i, Index left) {
      const Floats change =
          load(g + i, left) * factor - mean - (load(x + i, left) - m.mean) * slope;
      all.of_x.put(at + i, change * m.reciprocal, left);
      all.x.prefetch(at + i + next), all.g.prefetch(at + i + next);
    });
  });
}

Kernel normalization(const Attributes& attributes) {
  return [l = NormLayout(attributes), statistics = attributes.integers("statistics"),
          rectifies = attributes.integer("rectifies") != 0,
          narrow = attributes.integer("narrow")](Call& call) {
    require(product(statistics) == l.sets, "the statistics have the wrong size");
    const Index size = l.sets * l.count, weights = l.period * l.channels;
    const Normalizing all{Numbers::of(call.input(0), size),
                          Numbers::output(call, 0, call.input(0).shape, narrow),
                          call.input(1).as<float>(weights),
                          call.input(2).as<float>(weights),
                          call.input_count() > 3 ? call.input(3).as<float>(size) : nullptr,
                          call.output<float>(1, statistics),
                          call.output<float>(2, statistics),
                          rectifies};
    call.in_ranges(l.sets, l.count, [&](Index begin, Index end) {
      if (l.is_layer()) return normalize_rows(l, all, begin, end);
      for (Index set = begin; set < end; ++set) normalize_set(l, all, set);
    });
  };
}

Kernel normalization_backward(const Attributes& attributes) {
  return [l = NormLayout(attributes), narrow = attributes.integer("narrow")](Call& call) {
    const Tensor &gradient = call.input(0), &scale = call.input(2);
    const Index size = l.sets * l.count, weights = l.period * l.channels;
    const NormGradients all{Numbers::of(gradient, size),
                            Numbers::of(call.input(1), size),
                            Numbers::output(call, 0, gradient.shape, narrow),
                            scale.as<float>(weights),
                            call.output<float>(1, scale.shape),
                            call.output<float>(2, scale.shape)};
    clear(all.of_scale, weights), clear(all.of_bias, weights);
    if (!size) return;
    // Each task has sums of its own, so the result doesn't depend on the number of threads.
    const Index tasks = std::clamp<Index>(size / std::max<Index>(16384, 8 * weights), 1,
                                          std::min<Index>(l.sets, 64));
    const Index step = round_up(2 * weights, 16);
    const Scratch sums(tasks * step);
    call.parallel(tasks, [&](Index task) {
      NormGradients own = all;
      own.of_scale = sums.data() + task * step, own.of_bias = own.of_scale + weights;
      clear(own.of_scale, step);
      const Index begin = task * l.sets / tasks, end = (task + 1) * l.sets / tasks;
      if (l.is_layer()) return gradients_of_rows(l, own, begin, end);
      for (Index set = begin; set < end; ++set) gradients_of_set(l, own, set);
    });
    call.in_ranges(weights, tasks, [&](Index begin, Index end) {
      for (const float* own = sums.data(); own < sums.data() + tasks * step; own += step) {
        for (Index i = begin; i < end; ++i)
          all.of_scale[i] += own[i], all.of_bias[i] += own[weights + i];
      }
    });
  };
}

const Operator kOperators[] = {
    {"Normalization", normalization},
    {"NormalizationBackward", normalization_backward},
};

}  // namespace
}  // namespace tilegrad
