// Scaled dot-product attention and its gradient, a few queries of one head at a time.
// The weights never leave the cache: the gradient computes them again, and their dropout mask.

#include <utility>

#include "functions.h"
#include "generator.h"
#include "products.h"

namespace tilegrad {
namespace {

constexpr Index kQueries = 24;

struct Settings {
  explicit Settings(const Attributes& attributes)
      : scale(attributes.real("scale")),
        rate(attributes.real("rate")),
        causal(attributes.integer("causal")),
        has_bias(attributes.integer("has_bias")),
        stream(attributes.integer("stream")) {}

  float scale, rate;
  bool causal, has_bias;
  Index stream;
};

// Hands out scratch memory piece by piece.
class Workspace {
 public:
  explicit Workspace(Index size) : memory_(size), next_(memory_.data()) {}

  float* take(Index size) { return std::exchange(next_, next_ + size); }
  Packed pack(Strided from, Index rows, Index columns) {
    return Packed(take(Packed::size(rows, columns)), from, rows, columns);
  }

 private:
  Scratch memory_;
  float* next_;
};

// The operands from `first` on: query, key, value, then the bias and the random state if any.
struct Attention : Settings {
  Attention(const Settings& settings, Call& call, size_t first) : Settings(settings) {
    const Tensor query = call.input(first), key = call.input(first + 1),
                 value = call.input(first + 2);
    const size_t rank = query.shape.size();
    require(rank >= 2 && key.shape.size() == rank && value.shape.size() == rank,
            "the ranks differ");
    heads = product(query.shape, 0, rank - 2), queries = query.shape[rank - 2],
    width = query.shape.back();
    keys = key.shape[rank - 2], value_width = value.shape.back();
    q = query.as<float>(heads * queries * width), k = key.as<float>(heads * keys * width);
    v = value.as<float>(heads * keys * value_width);
    step = round_up(keys, kPanel) + kPanel, narrow = round_up(std::max(width, value_width), kPanel);
    if (has_bias) find_bias_rows(call.input(first + 3), query.shape);
    if (rate > 0) generator = Generator(call.input(first + 3 + has_bias), stream);
  }

  void find_bias_rows(const Tensor& given, const Shape& shape) {
    require(
        given.shape.size() <= shape.size() && !given.shape.empty() && given.shape.back() == keys,
        "the bias misfits");
    Shape sizes = given.shape;
    sizes.insert(sizes.begin(), shape.size() - sizes.size(), 1);
    bias = given.as<float>(given.size()), bias_rows = {0};
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) {
      require(sizes[axis] == 1 || sizes[axis] == shape[axis], "the bias misfits");
      Shape longer;
      for (const Index outer : bias_rows) {
        for (Index i = 0; i < shape[axis]; ++i)
          longer.push_back(outer * sizes[axis] + i % sizes[axis]);
      }
      bias_rows = std::move(longer);
    }
  }

  Index visible(Index end) const { return causal ? std::min(keys, end) : keys; }

  // The softmax for `count` queries from `row` on. Rows are zero up to the end of their last
  // vector.
  void weigh(const Packed& key_columns, Index head, Index row, Index count, float* weights) const {
    const Index seen = visible(row + count), first = head * queries + row;
    multiply({q + first * width, width, 1}, key_columns, count, seen, width, weights, step);
    for (Index i = 0; i < count; ++i, weights += step) {
      const Index own = visible(row + i + 1), padded = round_up(own, kLanes);
      const float* added = has_bias ? bias + bias_rows[first + i] * keys : nullptr;
      for (Index j = 0; j < own; j += kLanes) {
        const Floats score =
            load(weights + j) * scale + (added ? load(added + j, own - j) : Floats{});
        store(weights + j,
              lane_numbers() < static_cast<int32_t>(own - j) ? score : splat(-kInfinity));
      }
      const float share = 1 / exponentiate(weights, padded, weights).sum;
      for (Index j = 0; j < seen; j += kLanes)
        store(weights + j, j < own ? load(weights + j) * share : Floats{});
    }
  }

  Floats kept(Index query, Index j) const {
    return rate > 0 ? generator.dropout(query * keys + j, rate) : splat(1);
  }

  Index room() const { return 3 * narrow * step + 2 * kQueries * step + kQueries * narrow; }

  Index heads, queries, keys, width, value_width, step, narrow;
  const float *q, *k, *v, *bias = nullptr;
  Shape bias_rows;
  Generator generator;
};

void attend(Call& call, const Settings& settings) {
  const Attention a(settings, call, 0);
  Shape shape = call.input(0).shape;
  shape.back() = a.value_width;
  float* y = call.output<float>(0, shape);
  if (!a.keys) return clear(y, product(shape));
  call.in_ranges(a.heads, a.queries * a.keys, [&](Index begin, Index end) {
    [[maybe_unused]] const FlushDenormals flush;
    for (Index head = begin; head < end; ++head) {
      Workspace space(a.room());
      const Packed key_columns =
          space.pack({a.k + head * a.keys * a.width, 1, a.width}, a.width, a.keys);
      const Packed values = space.pack({a.v + head * a.keys * a.value_width, a.value_width, 1},
                                       a.keys, a.value_width);
      float* weights = space.take(kQueries * a.step);
      for (Index row = 0; row < a.queries; row += kQueries) {
        const Index count = std::min(kQueries, a.queries - row), seen = a.visible(row + count),
                    first = head * a.queries + row;
        a.weigh(key_columns, head, row, count, weights);
        for (Index i = 0; i < count && a.rate > 0; ++i) {
          float* own = weights + i * a.step;
          for (Index j = 0; j < seen; j += kLanes)
            store(own + j, load(own + j) * a.kept(first + i, j));
        }
        multiply({weights, a.step, 1}, values, count, a.value_width, seen,
                 y + first * a.value_width, a.value_width);
      }
    }
  });
}

// Turns the weights into the dropped ones, and their gradient into that of the scores.
void through_softmax(const Attention& a, Index query, Index seen, float* weights, float* slopes) {
  const float mean = sum_over(round_up(seen, kLanes), [&](Index j, Index) {
    const Floats factor = a.kept(query, j), weight = load(weights + j);
    const Floats slope =
        lane_numbers() < static_cast<int32_t>(seen - j) ? load(slopes + j) * factor : Floats{};
    store(slopes + j, slope);
    store(weights + j, factor == 0 ? -weight : weight);  // the sign remembers the mask
    return slope * weight;
  });
  const float gain = 1 / (1 - a.rate);
  for (Index j = 0; j < seen; j += kLanes) {
    const Floats weight = load(weights + j);
    store(slopes + j, (load(slopes + j) - mean) * magnitude(weight) * a.scale);
    store(weights + j, relu(weight) * gain);
  }
}

void attention_gradients(Call& call, const Settings& settings) {
  const Attention a(settings, call, 1);
  const float* g = call.input(0).as<float>(a.heads * a.queries * a.value_width);
  float* results[3];
  for (size_t i = 0; i < 3; ++i) results[i] = call.output<float>(i, call.input(i + 1).shape);
  if (!a.keys) return clear(results[0], call.input(1).size());
  call.in_ranges(a.heads, a.queries * a.keys, [&](Index begin, Index end) {
    [[maybe_unused]] const FlushDenormals flush;
    for (Index head = begin; head < end; ++head) {
      Workspace space(a.room());
      const Strided k{a.k + head * a.keys * a.width, a.width, 1};
      const Packed key_rows = space.pack(k, a.keys, a.width),
                   key_columns = space.pack(k.transposed(), a.width, a.keys);
      const Packed value_columns = space.pack(
          {a.v + head * a.keys * a.value_width, 1, a.value_width}, a.value_width, a.keys);
      float *weights = space.take(kQueries * a.step), *slopes = space.take(kQueries * a.step);
      float* block = space.take(kQueries * a.narrow);
      float *of_keys = results[1] + head * a.keys * a.width,
            *of_values = results[2] + head * a.keys * a.value_width;
      std::fill_n(of_keys, a.keys * a.width, 0.0f);
      std::fill_n(of_values, a.keys * a.value_width, 0.0f);
      for (Index row = 0; row < a.queries; row += kQueries) {
        const Index count = std::min(kQueries, a.queries - row), seen = a.visible(row + count),
                    first = head * a.queries + row;
        const Strided of_y{g + first * a.value_width, a.value_width, 1},
            q{a.q + first * a.width, a.width, 1};
        a.weigh(key_columns, head, row, count, weights);
        multiply(of_y, value_columns, count, seen, a.value_width, slopes, a.step);
        for (Index i = 0; i < count; ++i)
          through_softmax(a, first + i, seen, weights + i * a.step, slopes + i * a.step);
        multiply({weights, 1, a.step}, Packed(block, of_y, count, a.value_width), seen,
                 a.value_width, count, of_values, a.value_width, {of_values, a.value_width, 1});
        multiply({slopes, 1, a.step}, Packed(block, q, count, a.width), seen, a.width, count,
                 of_keys, a.width, {of_keys, a.width, 1});
        multiply({slopes, a.step, 1}, key_rows, count, a.width, seen, results[0] + first * a.width,
                 a.width);
      }
    }
  });
}

template <void (*Compute)(Call&, const Settings&)>
Kernel make(const Attributes& attributes) {
  return [settings = Settings(attributes)](Call& call) { Compute(call, settings); };
}

const Operator kOperators[] = {
    {"ScaledAttention", make<attend>},
    {"ScaledAttentionGrad", make<attention_gradients>},
};

}  // namespace
}  // namespace tilegrad
