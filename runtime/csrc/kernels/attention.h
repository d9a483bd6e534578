// What scaled dot-product attention and its gradient share. Both take a block of one head's keys
// and a block of its queries at a time, so the weights are never stored whole.
#pragma once

#include "functions.h"
#include "generator.h"
#include "packed.h"

namespace tilegrad {

constexpr Index kKeys = 256;             // of a block
constexpr Index kStep = kKeys + kLanes;  // between rows of scores, which would collide otherwise

struct AttentionSettings {
  explicit AttentionSettings(const Attributes& attributes)
      : scale(attributes.real("scale")),
        rate(attributes.real("rate")),
        causal(attributes.integer("causal")),
        has_bias(attributes.integer("has_bias")),
        interleaved(attributes.integer("interleaved")),
        packed(attributes.integer("packed")),
        group(attributes.integer("group")),
        stream(attributes.integer("stream")) {}

  float scale, rate;
  bool causal, has_bias;
  bool interleaved;  // the operands and results are [batch, position, head, feature]
  bool packed;       // then query, key and value are one tensor of all their heads, and so is its
                     // gradient
  Index group;       // how many neighbouring heads share a key and a value
  Index stream;
};

// A matrix for each head. Some heads' rows may lie side by side.
struct Heads {
  Matrix operator[](Index head) const {
    head /= repeats;
    return first.from(head / side_by_side * rows, head % side_by_side * width);
  }

  Matrix first;
  Index rows, width, side_by_side, repeats;
};

// The operands from `first` on: query, key, value, then the bias and the random state if any.
// With bfloat16 ones, the products round their operands, and the results are bfloat16.
struct Attention : AttentionSettings {
  Attention(const AttentionSettings& settings, Call& call, size_t first)
      : AttentionSettings(settings) {
    const Tensor query = call.input(first), key = call.input(first + 1),
                 value = call.input(first + 2);
    const size_t rank = query.shape.size(), along = interleaved ? 1 : rank - 2;
    require(rank >= 2 && key.shape.size() == rank && value.shape.size() == rank,
            "the ranks differ");
    require(!interleaved || rank == 4, "interleaved heads need four axes");
    Shape shape = query.shape;
    std::swap(shape[along], shape[rank - 2]);
    require(!packed || (interleaved && shape[1] % 3 == 0), "the heads are not packed");
    if (packed) shape[1] /= 3;
    heads = product(shape, 0, rank - 2), queries = shape[rank - 2], width = shape.back();
    keys = key.shape[along], value_width = value.shape.back();
    side_by_side = interleaved ? shape[1] : 1;
    require(group == 1 || (group > 1 && rank == 4 && !packed && shape[1] % group == 0),
            "the heads are not in groups");
    q = part(query, 0), k = part(key, 1, group), v = part(value, 2, group);
    widest = round_up(std::max(width, value_width), Multiplier::kStrip);
    if (has_bias)
      find_bias_rows(call.input(first + 3), shape),
          find_reaches(call, call.input(first + 3).size());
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

  // Libraries give a causal mask, and padding, as a bias of minus infinity or the lowest float. The
  // keys after a row's last other number have no weight, unless that is hardly higher.
  void find_reaches(Call& call, Index size) {
    constexpr float kHidden = -1e38f, kSeen = -1e30f;
    reaches.resize(keys ? size / keys : 0);
    call.in_ranges(reaches.size(), keys, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const float* row = bias + i * keys;
        Index reach = keys;
        while (reach > kLanes &&
               total(load(row + reach - kLanes) < kHidden ? Floats{} : splat(1)) == 0)
          reach -= kLanes;
        while (reach > 1 && row[reach - 1] < kHidden) --reach;
        reaches[i] = row[reach - 1] > kSeen ? reach : keys;
      }
    });
    if (std::count(reaches.begin(), reaches.end(), keys) == static_cast<Index>(reaches.size()))
      reaches.clear();
  }

  // Of a tensor like the query, the key or the value.
  Heads part(const Tensor& x, Index which, Index repeats = 1) const {
    return heads_in(x, which ? keys : queries, which == 2 ? value_width : width, packed ? 3 : 1,
                    packed ? which : 0, repeats);
  }

  Heads like_result(const Tensor& x) const { return heads_in(x, queries, value_width, 1, 0, 1); }

  Heads heads_in(const Tensor& x, Index rows, Index columns, Index parts, Index which,
                 Index repeats) const {
    const Index across = ceil_div(side_by_side, repeats), run = across * columns;
    const Matrix all = Matrix::of(x, parts * heads / repeats * rows * columns, parts * run);
    return {all.from(0, which * run), rows, columns, across, repeats};
  }

  Tensor output(Call& call, size_t position, const Shape& shape) const {
    return {call.output<void>(position, shape), q.first.type, shape};
  }

  template <typename Attempt>
  void choose_multiplier(const Attempt& attempt) const {
    const bool is_large = std::min(queries, keys) >= 48 && width >= (keys > 128 ? 24 : 48);
    Multiplier::choose(q.first.type == Type::kBFloat16, is_large, attempt);
  }

  // How many keys from `key` on, of one block, the queries from `first` to `end` see.
  Index visible(Index head, Index first, Index end, Index key) const {
    Index reach = reaches.empty() ? keys : 0;
    for (Index row = first; row < end && !reaches.empty(); ++row)
      reach = std::max(reach, reaches[bias_rows[head * queries + row]]);
    return std::clamp<Index>((causal ? std::min(reach, end) : reach) - key, 0, kKeys);
  }

  bool hides_keys() const { return causal || !reaches.empty(); }

  // Gives the function from a vector's place in a block to its scores. `sums` are a query's.
  auto scores(Index head, Index row, Index key, const float* sums, float unit) const {
    const float* added = has_bias ? bias + bias_rows[head * queries + row] * keys + key : nullptr;
    return [=, factor = scale * unit](Index j, Index left) {
      const Floats score = load(sums + j) * factor + (added ? load(added + j, left) : Floats{});
      return left >= kLanes                                ? score
             : lane_numbers() < static_cast<int32_t>(left) ? score
                                                           : splat(-kInfinity);
    };
  }

  Floats kept(Index head, Index row, Index key) const {
    return generator.dropout((head * queries + row) * keys + key, rate);
  }

  Index heads, side_by_side, queries, keys, width, value_width, widest;
  Heads q, k, v;
  const float* bias = nullptr;
  Shape bias_rows;
  Shape reaches;  // of the bias's rows, unless it hides no last key
  Generator generator;
};

// The processor does not foresee the rows of interleaved heads, which lie far apart. So a short
// head fetches the next one's, one for each of its own.
template <size_t Count>
class NextHead {
 public:
  NextHead(const Attention& a, Index head, const std::array<Heads, Count>& all) {
    if (!a.interleaved || a.keys > kKeys || head + 1 == a.heads) return;
    for (size_t i = 0; i < Count; ++i) {
      const Matrix x = all[i][head + 1];
      parts_[i] = {static_cast<const char*>(x.data), all[i].rows, x.row_step * x.width(),
                   all[i].width * x.width()};
    }
  }

  [[gnu::always_inline]] void fetch(Index row) const {
    for (const Part& x : parts_) {
      for (Index at = 0; row < x.rows && at < x.bytes; at += kLine)
        prefetch(x.data, row * x.step + at);
    }
  }

 private:
  struct Part {
    const char* data;
    Index rows, step, bytes;
  } parts_[Count] = {};
};

}  // namespace tilegrad
