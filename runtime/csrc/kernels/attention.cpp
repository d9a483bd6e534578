// Scaled dot-product attention and its gradient, a block of queries of one head at a time.
// The weights are never stored whole: the gradient computes them again, and their dropout mask.

#include "functions.h"
#include "generator.h"
#include "multiplier.h"
#include "products.h"

namespace tilegrad {
namespace {

constexpr Index kStrip = Multiplier::kStrip, kLeastQueries = 24,
                kMostQueries = Multiplier::kRowUnit;

struct Settings {
  explicit Settings(const Attributes& attributes)
      : scale(attributes.real("scale")),
        rate(attributes.real("rate")),
        causal(attributes.integer("causal")),
        has_bias(attributes.integer("has_bias")),
        interleaved(attributes.integer("interleaved")),
        stream(attributes.integer("stream")) {}

  float scale, rate;
  bool causal, has_bias;
  bool interleaved;  // the operands and results are [batch, position, head, feature]
  Index stream;
};

// The operands from `first` on: query, key, value, then the bias and the random state if any.
// With bfloat16 ones, the products round their operands, and the results are bfloat16.
struct Attention : Settings {
  Attention(const Settings& settings, Call& call, size_t first)
      : Settings(settings), multiplier(Multiplier::of(call.input(first).type == Type::kBFloat16)) {
    const Tensor query = call.input(first), key = call.input(first + 1),
                 value = call.input(first + 2);
    const size_t rank = query.shape.size(), along = interleaved ? 1 : rank - 2;
    require(rank >= 2 && key.shape.size() == rank && value.shape.size() == rank,
            "the ranks differ");
    require(!interleaved || rank == 4, "interleaved heads need four axes");
    Shape shape = query.shape;
    std::swap(shape[along], shape[rank - 2]);
    heads = product(shape, 0, rank - 2), queries = shape[rank - 2], width = shape.back();
    keys = key.shape[along], value_width = value.shape.back();
    side_by_side = interleaved ? shape[1] : 1;
    q = Matrix::of(query, heads * queries * width, width);
    k = Matrix::of(key, heads * keys * width, width);
    v = Matrix::of(value, heads * keys * value_width, value_width);
    step = round_up(keys, kStrip) + kLanes;  // not a power of two, whose rows would collide
    widest = round_up(std::max(width, value_width), kStrip);
    const bool is_brief = q.type == Type::kFloat || (causal && keys <= 512);
    block = is_brief ? round_up(kLeastQueries, multiplier.tile_rows) : kMostQueries;
    if (has_bias) find_bias_rows(call.input(first + 3), shape);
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

  Matrix output(Call& call, size_t position, const Shape& shape) const {
    return {call.output<void>(position, shape), q.type, shape.back(), 1};
  }

  // One head's `count` rows, of a tensor that is described as a plain matrix.
  Matrix of_head(Matrix all, Index head, Index count) const {
    const Index place = head % side_by_side;
    Matrix own = all.from((head - place) * count + place, 0);
    own.row_step *= side_by_side;
    return own;
  }

  // The processor does not foresee rows that lie so far apart.
  void prefetch(Matrix all, Index head, Index count) const {
    Lookahead ahead(of_head(all, head, count), count, all.row_step, count);
    for (Index i = 0; i < count; ++i) ahead.step();
  }

  Index visible(Index end) const { return causal ? std::min(keys, end) : keys; }

  // Turns a row of scores into weights that are not yet shares of 1, and gives the factor for that.
  // The row is zero from its last visible key to the end of the vector that holds `seen`.
  float weigh(Index head, Index row, Index seen, float* weights) const {
    const Index own = visible(row + 1), padded = round_up(own, kLanes);
    const float* added = has_bias ? bias + bias_rows[head * queries + row] * keys : nullptr;
    fill_row(weights, padded, [=, factor = scale](Index j, Index) {
      const Floats score =
          load(weights + j) * factor + (added ? load(added + j, own - j) : Floats{});
      return lane_numbers() < static_cast<int32_t>(own - j) ? score : splat(-kInfinity);
    });
    for (Index j = padded; j < seen; j += kLanes) store(weights + j, Floats{});
    return 1 / exponentiate(weights, padded, weights).sum;
  }

  Floats kept(Index query, Index j) const {
    return rate > 0 ? generator.dropout(query * keys + j, rate) : splat(1);
  }

  const Multiplier& multiplier;
  Index heads, side_by_side, queries, keys, width, value_width, step, widest, block;
  Matrix q, k, v;
  const float* bias = nullptr;
  Shape bias_rows;
  Generator generator;
};

// A right operand, packed.
struct Right {
  Right(const Multiplier& multiplier, Matrix b, Index its_depth, Index columns)
      : words(multiplier.right_size(its_depth, columns)), depth(its_depth) {
    multiplier.pack_right(b, depth, columns, words.data());
  }

  Scratch words;
  Index depth;
};

// Float32 results, with room for whole tiles.
struct Sums {
  Sums(const Multiplier& used, Index rows, Index row_step)
      : multiplier(used),
        size(round_up(rows, used.tile_rows) * row_step),
        step(row_step),
        memory(size) {}

  void multiply(Matrix a, const Right& b, Index rows, Index columns, Index depth,
                bool adds = false) const {
    if (&multiplier == &Multiplier::of(false)) {  // in the cache, floats do not repay packing
      const Packed right(b.words.data(), round_up(b.depth, kLanes));
      return tilegrad::multiply(a.floats(), right, rows, columns, depth, row(0), step,
                                {adds ? row(0) : nullptr, step, 1});
    }
    const Scratch left(multiplier.left_size(rows, depth));
    multiplier.pack_left(a, rows, depth, left.data());
    multiplier.multiply(left.data(), b.words.data(), rows, columns, depth, b.depth, row(0), step,
                        adds);
  }

  float* row(Index i) const { return memory.data() + i * step; }
  Matrix matrix() const { return {row(0), Type::kFloat, step, 1}; }

  void write(Index rows, Index columns, Matrix to) const {
    to.typed([&](auto* place) {
      for (Index i = 0; i < rows; ++i) convert(row(i), columns, place + i * to.row_step);
    });
  }

  const Multiplier& multiplier;
  Index size, step;
  Scratch memory;
};

// Takes every `stride`th block from `first` on, which evens out a causal mask's work.
void attend_in_head(const Attention& a, Index head, Index first, Index stride, Matrix y) {
  const Right key_columns(a.multiplier, a.of_head(a.k, head, a.keys).transposed(), a.width, a.keys);
  const Right values(a.multiplier, a.of_head(a.v, head, a.keys), a.keys, a.value_width);
  const Sums weights(a.multiplier, a.block, a.step), mixed(a.multiplier, a.block, a.widest);
  for (Index row = first * a.block; row < a.queries; row += stride * a.block) {
    const Index count = std::min(a.block, a.queries - row), seen = a.visible(row + count),
                query = head * a.queries + row;
    weights.multiply(a.of_head(a.q, head, a.queries).from(row, 0), key_columns, count, seen,
                     a.width);
    for (Index i = 0; i < count; ++i) {
      float* own = weights.row(i);
      const float share = a.weigh(head, row + i, seen, own);
      for (Index j = 0; j < seen; j += kLanes)
        store(own + j, load(own + j) * share * a.kept(query + i, j));
    }
    mixed.multiply(weights.matrix(), values, count, a.value_width, seen);
    mixed.write(count, a.value_width, a.of_head(y, head, a.queries).from(row, 0));
  }
}

void attend(Call& call, const Settings& settings) {
  const Attention a(settings, call, 0);
  Shape shape = call.input(0).shape;
  shape.back() = a.value_width;
  const Matrix y = a.output(call, 0, shape);
  const Index parts =
      std::min(ceil_div(2 * call.threads() - 1, a.heads), ceil_div(a.queries, a.block));
  call.in_ranges(a.heads * parts, a.queries * a.keys / parts, [&](Index begin, Index end) {
    [[maybe_unused]] const FlushDenormals flush;
    const Multiplier::Turn turn(a.multiplier);
    for (Index i = begin; i < end; ++i) attend_in_head(a, i / parts, i % parts, parts, y);
  });
}

// Turns the weights into the dropped shares, and their gradient into that of the scores.
void through_softmax(const Attention& a, Index query, Index seen, float share, float* weights,
                     float* slopes) {
  const float mean = sum_over(round_up(seen, kLanes), [&](Index j, Index) {
    const Floats factor = a.kept(query, j), weight = load(weights + j) * share;
    const Floats slope =
        lane_numbers() < static_cast<int32_t>(seen - j) ? load(slopes + j) * factor : Floats{};
    store(slopes + j, slope);
    store(weights + j, factor == 0 ? -weight : weight);  // the sign remembers the mask
    return slope * weight;
  });
  const float gain = 1 / (1 - a.rate), scale = a.scale;
  for (Index j = 0; j < seen; j += kLanes) {
    const Floats weight = load(weights + j);
    store(slopes + j, (load(slopes + j) - mean) * magnitude(weight) * scale);
    if (a.rate > 0) store(weights + j, relu(weight) * gain);
  }
}

void gradients_in_head(const Attention& a, Index head, Matrix g, const Matrix* results) {
  const Multiplier& m = a.multiplier;
  const Matrix k = a.of_head(a.k, head, a.keys), v = a.of_head(a.v, head, a.keys);
  const Right key_rows(m, k, a.keys, a.width), key_columns(m, k.transposed(), a.width, a.keys);
  const Right value_columns(m, v.transposed(), a.value_width, a.keys);
  const Sums weights(m, a.block, a.step), slopes(m, a.block, a.step),
      of_queries(m, a.block, a.widest);
  const Sums of_keys(m, a.keys, a.widest), of_values(m, a.keys, a.widest);
  clear(of_keys.row(0), of_keys.size), clear(of_values.row(0), of_values.size);
  for (Index row = 0; row < a.queries; row += a.block) {
    const Index count = std::min(a.block, a.queries - row), seen = a.visible(row + count),
                query = head * a.queries + row;
    const auto block_of = [&](Matrix all) { return a.of_head(all, head, a.queries).from(row, 0); };
    const Matrix of_y = block_of(g), q = block_of(a.q);
    weights.multiply(q, key_columns, count, seen, a.width);
    slopes.multiply(of_y, value_columns, count, seen, a.value_width);
    for (Index i = 0; i < count; ++i) {
      const float share = a.weigh(head, row + i, seen, weights.row(i));
      through_softmax(a, query + i, seen, share, weights.row(i), slopes.row(i));
    }
    of_values.multiply(weights.matrix().transposed(), {m, of_y, count, a.value_width}, seen,
                       a.value_width, count, true);
    of_keys.multiply(slopes.matrix().transposed(), {m, q, count, a.width}, seen, a.width, count,
                     true);
    of_queries.multiply(slopes.matrix(), key_rows, count, a.width, seen);
    of_queries.write(count, a.width, block_of(results[0]));
  }
  of_keys.write(a.keys, a.width, a.of_head(results[1], head, a.keys));
  of_values.write(a.keys, a.value_width, a.of_head(results[2], head, a.keys));
}

void attention_gradients(Call& call, const Settings& settings) {
  const Attention a(settings, call, 1);
  const Matrix g = Matrix::of(call.input(0), a.heads * a.queries * a.value_width, a.value_width);
  Matrix results[3];
  for (size_t i = 0; i < 3; ++i) results[i] = a.output(call, i, call.input(i + 1).shape);
  // Neighbouring heads share pages and lines, so they go to one thread if there are enough.
  const Index together = std::clamp<Index>(a.heads / (4 * call.threads()), 1, a.side_by_side);
  call.in_ranges(ceil_div(a.heads, together), together * a.queries * a.keys,
                 [&](Index begin, Index end) {
                   end = std::min(a.heads, end * together);
                   [[maybe_unused]] const FlushDenormals flush;
                   const Multiplier::Turn turn(a.multiplier);
                   for (Index head = begin * together; head < end; ++head) {
                     if (a.interleaved && head + 1 < end) {
                       for (const Matrix& x : {a.q, g, results[0]})
                         a.prefetch(x, head + 1, a.queries);
                       for (const Matrix& x : {a.k, a.v, results[1], results[2]})
                         a.prefetch(x, head + 1, a.keys);
                     }
                     gradients_in_head(a, head, g, results);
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
