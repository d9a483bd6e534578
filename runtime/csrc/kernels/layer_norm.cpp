// Layer normalization and its gradient. Rows are often short, so several share the vectors that
// hold their statistics.

#include "normalization.h"
#include "transposing.h"

namespace tilegrad {
namespace {

struct Rows {
  // Lane n is the mean of `term(row n's offset, n)(i, remaining)` over that row.
  template <typename Term>
  [[gnu::always_inline]] Floats means(const Term& term) const {
    Floats sums[kLanes] = {};
    for (Index n = 0; n < count; ++n) {
      const auto own = term((first + n) * length, n);
      Floats sum{};
      if (length > kStretch) sum[0] = sum_over(length, own);
      if (length <= kStretch)
        each_vector(length, [&](Index i, Index left) { sum += own(i, left); });
      sums[n] = sum;
    }
    return totals(sums) / static_cast<float>(length);
  }

  Moments moments(Numbers x, float epsilon) const {
    return {epsilon, [&](Floats centers, const auto& term) {
              return means([&](Index at, Index n) {
                return [=, center = centers[n]](Index i, Index left) {
                  return term(x.get(at + i, left, center) - center);
                };
              });
            }};
  }

  Index first, count, length;
};

// As many at a time as stay in the first cache.
template <typename Action>
void in_groups(Index begin, Index end, Index length, const Action& action) {
  const Index most = std::clamp<Index>(3072 / std::max<Index>(length, 1), 1, kLanes);
  for (Index first = begin; first < end; first += most)
    action(Rows{first, std::min(most, end - first), length});
}

}  // namespace

void normalize_rows(const NormLayout& l, Normalizing all, Index begin, Index end) {
  in_groups(begin, end, l.count, [&](Rows rows) {
    const Moments m = rows.moments(all.x, l.epsilon);
    store(all.means + rows.first, m.mean, rows.count);
    store(all.variances + rows.first, m.variance, rows.count);
    for (Index n = 0, at = rows.first * rows.length; n < rows.count; ++n, at += rows.length) {
      each_vector(
          rows.length, [=, mean = m.mean[n], factor = m.reciprocal[n]](Index i, Index left) {
            const Floats place = (all.x.get(at + i, left) - mean) * factor;
            all.finish(place * load(all.scale + i, left) + load(all.bias + i, left), at + i, left);
            all.x.prefetch(at + i + rows.count * rows.length),
                all.y.prefetch(at + i + rows.count * rows.length);
          });
    }
  });
}

void gradients_of_rows(const NormLayout& l, NormGradients all, Index begin, Index end) {
  in_groups(begin, end, l.count, [&](Rows rows) {
    const Moments m = rows.moments(all.x, l.epsilon);
    const auto place = [&](Index at, Index n, Index left) {
      return (all.x.get(at, left, m.mean[n]) - m.mean[n]) * m.reciprocal[n];
    };
    const auto scaled = [&](Index at, Index) {
      return
          [=](Index i, Index left) { return all.g.get(at + i, left) * load(all.scale + i, left); };
    };
    const Floats means = rows.means(scaled), slopes = rows.means([&](Index at, Index n) {
      return [=](Index i, Index left) { return scaled(at, n)(i, left) * place(at + i, n, left); };
    });
    each_vector(rows.length, [&](Index i, Index left) __attribute__((always_inline)) {
      const Floats scale = load(all.scale + i, left);
      const Index ahead = rows.count * rows.length;
      Floats weighted{}, plain{};
      for (Index n = 0, at = rows.first * rows.length + i; n < rows.count; ++n, at += rows.length) {
        const Floats g = all.g.get(at, left), x = place(at, n, left);
        weighted += g * x, plain += g;
        all.of_x.put(at, (g * scale - means[n] - x * slopes[n]) * m.reciprocal[n], left);
        all.x.prefetch(at + ahead), all.g.prefetch(at + ahead), all.of_x.prefetch(at + ahead);
      }
      store(all.of_scale + i, load(all.of_scale + i, left) + weighted, left);
      store(all.of_bias + i, load(all.of_bias + i, left) + plain, left);
    });
  });
}

}  // namespace tilegrad
