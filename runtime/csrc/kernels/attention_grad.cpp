// The gradient of attention, which computes the weights again, and their dropout mask.
//
// A query's gradient adds up the blocks of keys in order, and a key's the blocks of queries. So a
// head can be cut into stripes both ways, whose crossings run in waves, and no result depends
// on the cut.

#include <atomic>

#include "attention.h"
#include "waves.h"

namespace tilegrad {
namespace {

constexpr Index kQueries = Multiplier::kRowUnit;
constexpr Index kKeyUnit = 32;  // a multiplier writes no row past a multiple of it

struct Range {
  Index begin, end;
};

// Its operands are the result's gradient, the result, attention's own, and the moments that it
// gave. Each head of a group gives its own gradient of the key and the value.
struct Gradient : Attention {
  Gradient(const AttentionSettings& settings, Call& call)
      : Attention(settings, call, 2),
        g(like_result(call.input(0))),
        y(like_result(call.input(1))),
        moments(call.input(call.input_count() - 1).as<float>(2 * heads * queries)) {
    Tensor result;
    for (Index i = 0; i < 3; ++i) {
      Shape shape = call.input(i + 2).shape;
      if (i && group > 1) shape[1 + interleaved] *= group;
      if (!i || !packed) result = output(call, i, shape);
      results[i] = part(result, i);
    }
  }

  Heads g, y, results[3];
  const float* moments;
};

// One head's sums, in whole tiles.
class Head {
 public:
  static Index size(const Attention& a) {
    return (round_up(a.queries, kQueries) + 2 * round_up(a.keys, kKeyUnit)) * a.widest +
           round_up(a.queries, kLanes);
  }

  Head(const Gradient& gradient, const Multiplier& multiplier, Index head, float* memory)
      : a(gradient),
        m(multiplier),
        head_(head),
        of_queries_{m, memory, a.widest},
        of_keys_(of_queries_.from(round_up(a.queries, kQueries))),
        of_values_(of_keys_.from(round_up(a.keys, kKeyUnit))),
        means_(of_values_.row(round_up(a.keys, kKeyUnit))) {}

  // Each query's mean of its weights' gradients.
  void start() const {
    const Matrix g = a.g[head_], y = a.y[head_];
    for (Index i = 0; i < a.queries; ++i) {
      const Numbers left{g.from(i, 0).data, g.type}, right{y.from(i, 0).data, y.type};
      Floats sum{};
      each_vector(a.value_width,
                  [&](Index j, Index n) { sum += left.get(j, n) * right.get(j, n); });
      means_[i] = total(sum);
    }
    if (!a.keys) clear(of_queries_.data, a.queries * a.widest);
    if (a.hides_keys() || !a.queries) clear(of_keys_.data, means_ - of_keys_.data);
  }

  void add(Range queries, Range keys) const {
    const auto seen_by = [&](Index row) { return a.visible(head_, row, row + 1, 0); };
    const bool is_slanted = a.queries && a.keys <= kKeys && seen_by(0) < seen_by(a.queries - 1);
    const Index few = &m == &Multiplier::plain() ? 24 : 48;  // the others pack each block
    const Index block = is_slanted ? round_up(few, m.tile_rows) : kQueries;
    const auto& [of_q, of_k, of_v] = a.results;
    const NextHead<8> next(a, head_, {a.q, a.k, a.v, a.g, a.y, of_q, of_k, of_v});
    const Scratch scores(2 * block * kStep);
    const Sums weights{m, scores.data(), kStep}, slopes = weights.from(block);
    for (Index key = keys.begin, count;
         key < keys.end && (count = a.visible(head_, queries.begin, queries.end, key));
         key += kKeys) {
      const Matrix k = a.k[head_].from(key, 0), v = a.v[head_].from(key, 0);
      const PackedRight key_rows(m, k, count, a.width),
          key_columns(m, k.transposed(), a.width, count);
      const PackedRight value_columns(m, v.transposed(), a.value_width, count);
      for (Index row = queries.begin; row < queries.end; row += block) {
        const Index rows = std::min(block, queries.end - row),
                    seen = a.visible(head_, row, row + rows, key);
        if (!seen) continue;
        const Matrix g = a.g[head_].from(row, 0), q = a.q[head_].from(row, 0);
        weights.multiply({m, q, rows, a.width}, 0, key_columns, rows, seen);
        slopes.multiply({m, g, rows, a.value_width}, 0, value_columns, rows, seen);
        for (Index i = 0; i < rows; ++i)
          through_softmax(row + i, key, seen, weights.row(i), slopes.row(i)), next.fetch(row + i);
        const bool adds = a.hides_keys() || row > 0;
        of_values_.from(key).multiply({m, weights.matrix().transposed(), seen, rows}, 0,
                                      {m, g, rows, a.value_width}, seen, a.value_width, adds);
        of_keys_.from(key).multiply({m, slopes.matrix().transposed(), seen, rows}, 0,
                                    {m, q, rows, a.width}, seen, a.width, adds);
        of_queries_.from(row).multiply({m, slopes.matrix(), rows, seen}, 0, key_rows, rows, a.width,
                                       key > 0);
      }
    }
  }

  // Says whether the results are finite.
  bool finish() const {
    const auto scaled = [=](Index) { return a.scale; };
    bool is_finite = of_queries_.write(a.queries, a.width, a.results[0][head_], scaled);
    for (Index key = 0; key < a.keys; key += kKeys) {
      const Index count = std::min(kKeys, a.keys - key);
      const auto result = [&](int i) { return a.results[i][head_].from(key, 0); };
      is_finite &= of_keys_.from(key).write(count, a.width, result(1), scaled);
      is_finite &=
          of_values_.from(key).write(count, a.value_width, result(2), [](Index) { return 1.f; });
    }
    return is_finite;
  }

 private:
  // Turns the sums into the dropped shares, and their gradient into that of the scores.
  void through_softmax(Index row, Index key, Index seen, float* weights, float* slopes) const {
    const Index own = a.visible(head_, row, row + 1, key);
    const float* moments = a.moments + 2 * (head_ * a.queries + row);
    const float peak = moments[0], share = moments[1], mean = means_[row], unit = m.unit;
    const auto scores = a.scores(head_, row, key, weights, unit);
    const auto all = [=](const auto& kept) {
      each_vector(own, [=](Index j, Index left) {
        const Floats weight = exponential(scores(j, left) - peak, 0) * share, factor = kept(j);
        store(slopes + j, (load(slopes + j, left) * (factor * unit) - mean) * weight);
        store(weights + j, weight * factor);
      });
    };
    a.rate > 0 ? all([&](Index j) { return a.kept(head_, row, key + j); })
               : all([](Index) { return splat(1); });
    for (Index j = round_up(own, kLanes); j < seen; j += kLanes)
      store(weights + j, Floats{}), store(slopes + j, Floats{});
  }

  const Gradient& a;
  const Multiplier& m;
  Index head_;
  Sums of_queries_, of_keys_, of_values_;
  float* means_;
};

bool head_by_head(Call& call, const Gradient& a, const Multiplier& m) {
  std::atomic<bool> is_finite = true;
  // Neighbouring heads share pages and lines, so they go to one thread if there are enough.
  const Index together = std::clamp<Index>(a.heads / (4 * call.threads()), 1, a.side_by_side);
  call.in_ranges(ceil_div(a.heads, together), together * a.queries * a.keys,
                 [&](Index begin, Index end) {
                   [[maybe_unused]] const FlushDenormals flush;
                   const Multiplier::Turn turn(m);
                   const Scratch memory(Head::size(a));
                   end = std::min(a.heads, end * together);
                   for (Index i = begin * together; i < end; ++i) {
                     const Head head(a, m, i, memory.data());
                     head.start(), head.add({0, a.queries}, {0, a.keys});
                     if (!head.finish()) is_finite = false;
                   }
                 });
  return is_finite;
}

bool in_stripes(Call& call, const Gradient& a, const Multiplier& m, Index wanted) {
  std::atomic<bool> is_finite = true;
  const Scratch memory(a.heads * Head::size(a));
  const auto head = [&](Index i) { return Head(a, m, i, memory.data() + i * Head::size(a)); };
  const Index queries = round_up(ceil_div(a.queries, wanted), kQueries),
              keys = round_up(ceil_div(a.keys, wanted), kKeys);
  call.parallel(a.heads, [&](Index i) { head(i).start(); });
  in_waves(call, a.heads, ceil_div(a.queries, queries), ceil_div(a.keys, keys),
           [&](Index i, Index row, Index column) {
             [[maybe_unused]] const FlushDenormals flush;
             const Multiplier::Turn turn(m);
             head(i).add({row * queries, std::min(a.queries, (row + 1) * queries)},
                         {column * keys, (column + 1) * keys});
           });
  call.parallel(a.heads, [&](Index i) {
    if (!head(i).finish()) is_finite = false;
  });
  return is_finite;
}

void attention_gradients(Call& call, const AttentionSettings& settings) {
  const Gradient a(settings, call);
  const bool is_cut = a.heads < 2 * call.threads() && std::min(a.queries, a.keys) > kKeys;
  a.choose_multiplier([&](const Multiplier& m) {
    return is_cut ? in_stripes(call, a, m, ceil_div(8 * call.threads(), a.heads))
                  : head_by_head(call, a, m);
  });
}

const Operator kOperator{"ScaledAttentionGrad", [](const Attributes& attributes) -> Kernel {
                           return [settings = AttentionSettings(attributes)](Call& call) {
                             attention_gradients(call, settings);
                           };
                         }};

}  // namespace
}  // namespace tilegrad
