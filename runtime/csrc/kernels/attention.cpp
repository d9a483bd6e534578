// Scaled dot-product attention. Each query keeps its largest score so far, and scales what it has
// summed when a later block of keys raises that.

#include "attention.h"

#include <atomic>

namespace tilegrad {
namespace {

constexpr Index kMostQueries = 8 * Multiplier::kRowUnit;  // of a task, whose sums stay in the cache

struct Query {
  Floats sum;  // of its weights
  float peak;
};

// Turns a row of sums into scores, and gives the query's largest so far.
float score(const Attention& a, Index head, Index row, Index key, float unit, float* sums,
            const Query& query) {
  const auto scores = a.scores(head, row, key, sums, unit);
  Floats peaks = splat(query.peak);
  each_vector(a.visible(head, row, row + 1, key), [&](Index j, Index left) {
    const Floats own = scores(j, left);
    store(sums + j, own), peaks = larger(peaks, own);
  });
  return joined(peaks, larger);
}

// Turns those scores into weights, with zeros up to `seen`.
void weigh(const Attention& a, Index head, Index row, Index key, Index seen, float peak,
           float* weights, Query& query, float* mixed) {
  const Index own = a.visible(head, row, row + 1, key);
  const float base = peak == -kInfinity ? 0 : peak;
  Floats sum{};
  Index j = 0;
  for (; j < own; j += kLanes) {
    const Floats weight = exponential(load(weights + j) - base, 0);
    store(weights + j, weight), sum += weight;
  }
  for (; j < seen; j += kLanes) store(weights + j, Floats{});
  for (j = 0; a.rate > 0 && j < own; j += kLanes)
    store(weights + j, load(weights + j) * a.kept(head, row, key + j));
  if (key && peak != query.peak) {
    const Floats fading = exponential(splat(query.peak - base));
    query.sum *= fading;
    for (j = 0; j < a.value_width; j += kLanes) store(mixed + j, load(mixed + j) * fading);
  }
  query = {query.sum + sum, peak};
}

bool attend(const Attention& a, const Multiplier& m, Index head, Index first, Index count, Heads y,
            float* moments) {
  const Index block = round_up(24, m.tile_rows);  // its weights stay in the first cache
  const PackedLeft q(m, a.q[head].from(first, 0), count, a.width);
  const Scratch of_weights(block * kStep), of_mixed(round_up(count, block) * a.widest);
  const Scratch of_queries(count * sizeof(Query) / sizeof(float));
  const Sums weights{m, of_weights.data(), kStep}, mixed{m, of_mixed.data(), a.widest};
  Query* queries = reinterpret_cast<Query*>(of_queries.data());
  std::fill_n(queries, count, Query{{}, -kInfinity});
  const NextHead<4> next(a, head, {a.q, a.k, a.v, y});
  if (!a.keys) clear(mixed.data, count * a.widest);
  for (Index key = 0, keys; (keys = a.visible(head, first, first + count, key)); key += kKeys) {
    const PackedRight k(m, a.k[head].from(key, 0).transposed(), a.width, keys);
    const PackedRight v(m, a.v[head].from(key, 0), keys, a.value_width);
    for (Index row = 0; row < count; row += block) {
      const Index rows = std::min(block, count - row),
                  seen = a.visible(head, first + row, first + row + rows, key);
      if (!seen) continue;
      weights.multiply(q, row, k, rows, seen);
      float
          peaks[Multiplier::kRowUnit];  // in a loop of their own, so that no row waits for its peak
      for (Index i = row; i < row + rows; ++i)
        peaks[i - row] = score(a, head, first + i, key, m.unit, weights.row(i - row), queries[i]);
      for (Index i = row; i < row + rows; ++i) {
        weigh(a, head, first + i, key, seen, peaks[i - row], weights.row(i - row), queries[i],
              mixed.row(i));
        next.fetch(first + i);
      }
      mixed.from(row).multiply({m, weights.matrix(), rows, seen}, 0, v, rows, a.value_width,
                               key > 0);
    }
  }
  moments += 2 * (head * a.queries + first);
  for (Index i = 0; i < count; ++i)
    moments[2 * i] = queries[i].peak, moments[2 * i + 1] = a.keys ? 1 / total(queries[i].sum) : 0;
  return mixed.write(count, a.value_width, y[head].from(first, 0),
                     [=](Index i) { return moments[2 * i + 1]; });
}

// Gives also each query's largest score, and the factor that makes its weights shares of 1.
void attention(Call& call, const AttentionSettings& settings) {
  const Attention a(settings, call, 0);
  Shape shape = call.input(0).shape;
  shape.back() = a.value_width;
  if (a.packed) shape[2] = a.side_by_side;
  const Heads y = a.like_result(a.output(call, 0, shape));
  float* moments = call.output<float>(1, {a.heads * a.queries, 2});
  const Index wanted =
      std::max(ceil_div(4 * call.threads() - 3, a.heads), ceil_div(a.queries, kMostQueries));
  const Index length = round_up(ceil_div(a.queries, wanted), Multiplier::kRowUnit);
  const Index parts = ceil_div(a.queries, length);
  a.choose_multiplier([&](const Multiplier& m) {
    std::atomic<bool> is_finite = true;
    call.in_ranges(a.heads * parts, a.queries * a.keys / parts, [&](Index begin, Index end) {
      [[maybe_unused]] const FlushDenormals flush;
      const Multiplier::Turn turn(m);
      for (Index i = begin; i < end; ++i) {
        const Index first = (parts - 1 - i % parts) * length;  // the last see most, if causal
        if (!attend(a, m, i / parts, first, std::min(length, a.queries - first), y, moments))
          is_finite = false;
      }
    });
    return is_finite.load();
  });
}

const Operator kOperator{"ScaledAttention", [](const Attributes& attributes) -> Kernel {
                           return [settings = AttentionSettings(attributes)](Call& call) {
                             attention(call, settings);
                           };
                         }};

}  // namespace
}  // namespace tilegrad
