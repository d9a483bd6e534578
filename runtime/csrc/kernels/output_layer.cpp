// A linear layer, its cross-entropy and their gradients, for some rows at a time. The logits are
// never stored whole, and those of a row whose label is ignored are not computed.

#include "cross_entropy.h"
#include "multiplication.h"

namespace tilegrad {
namespace {

constexpr Index kLeastRows = 512, kLogits = 1 << 24;  // at a time
constexpr Index kClasses = 3072;                      // of the weight's gradient, at a time

struct Settings {
  Index ignored;
  bool rounds, narrow;  // as for a product; narrow logits have a narrow gradient
  Shape wanted;         // the gradients: 0 is the input's, 1 the weight's and 2 the bias's
};

// Its operands are the losses' gradient, the labels, the input, the weight, and the bias if any.
class OutputLayer : Settings {
 public:
  OutputLayer(const Settings& settings, Call& call) : Settings(settings), call_(call) {
    const Tensor &input = call.input(2), &weight = call.input(3);
    require(weight.shape.size() == 2, "the weight must be a matrix");
    count_ = call.input(1).size(), classes_ = weight.shape[0], width_ = weight.shape[1];
    g_ = call.input(0).as<float>(count_);
    labels_ = labels_in(call.input(1), count_, classes_, ignored);
    x_ = Matrix::of(input, count_ * width_, width_);
    w_ = Matrix::of(weight, classes_ * width_, width_);
    if (call.input_count() > 4) bias_ = Matrix::of(call.input(4), classes_, 0);
    clear(losses_ = call.output<float>(0, {count_}), count_);
    require(all_below(wanted.data(), wanted.size(), 3), "a gradient is unknown");
    const Shape shapes[] = {{count_, width_}, weight.shape, {classes_}};
    for (size_t i = 0; i < wanted.size(); ++i)
      gradients_[wanted[i]] = call.output<float>(i + 1, shapes[wanted[i]]);
  }

  void run() {
    Shape rows;
    for (Index i = 0; i < count_; ++i) {  // a NaN may have to pass
      if (labels_[i] != ignored || !is_finite({x_.from(i, 0).data, x_.type}, width_)) {
        rows.push_back(i);
      } else if (gradients_[0]) {
        clear(gradients_[0] + i * width_, width_);
      }
    }
    if (gradients_[2]) clear(gradients_[2], classes_);
    const Index total = rows.size(), most = std::max(kLeastRows, kLogits / classes_);
    if (!total && gradients_[1]) clear(gradients_[1], classes_ * width_);
    if (!total) return;
    const Index length = ceil_div(total, ceil_div(total, most));
    const Index step =
        round_up(classes_, 4 * kLanes) + 2 * kLanes;  // or rows may collide in the cache
    const Scratch memory(ceil_div(length * step, narrow ? 2 : 1));
    const Matrix logits{memory.data(), narrow ? Type::kBFloat16 : Type::kFloat, step, 1};
    for (Index first = 0; first < total; first += length)
      take(&rows[first], std::min(length, total - first), logits, first > 0);
  }

 private:
  void take(const Index* rows, Index count, Matrix logits, bool adds) {
    const auto picked = [=](Matrix all) {
      if (rows[count - 1] - rows[0] < count) return all.from(rows[0], 0);
      return all.picks = rows, all;
    };
    Multiplication{1, count, classes_, width_, rounds, picked(x_), w_.transposed(), logits, bias_}
        .run(call_);
    to_gradients(rows, count, logits);
    if (gradients_[0]) {
      const Matrix result = picked({gradients_[0], Type::kFloat, width_, 1});
      Multiplication{1, count, width_, classes_, rounds, logits, w_, result}.run(call_);
    }
    if (gradients_[1]) add_to_weights(count, logits.transposed(), picked(x_), adds);
    if (gradients_[2]) add_rows(logits, count, classes_, gradients_[2]);
  }

  void to_gradients(const Index* rows, Index count, Matrix logits) {
    call_.in_ranges(count, classes_, [&](Index begin, Index end) {
      [[maybe_unused]] const FlushDenormals flush;
      const Scratch powers(classes_ + kLanes);
      for (Index i = begin; i < end; ++i) {
        const Index row = rows[i], label = labels_[row];
        const Numbers own{logits.from(i, 0).data, logits.type};
        const Softmax softmax(own, classes_, powers.data());
        const bool counts = label != ignored;
        if (counts) losses_[row] = softmax.loss(label);
        softmax.gradient(counts ? label : 0, counts ? g_[row] : 0, own);
      }
    });
  }

  void add_to_weights(Index depth, Matrix slopes, Matrix x, bool adds) {
    const Index length = adds ? kClasses : classes_;
    const Scratch term(adds ? length * width_ : 0);
    for (Index first = 0; first < classes_; first += length) {
      const Index count = std::min(length, classes_ - first);
      float* total = gradients_[1] + first * width_;
      const Matrix result{adds ? term.data() : total, Type::kFloat, width_, 1};
      Multiplication{1, count, width_, depth, rounds, slopes.from(first, 0), x, result}.run(call_);
      if (adds) add_rows(result, 1, count * width_, total);
    }
  }

  void add_rows(Matrix matrix, Index rows, Index columns, float* total) {
    const Numbers terms{matrix.data, matrix.type};
    constexpr Index kRun = 512;
    call_.in_ranges(ceil_div(columns, kRun), rows * kRun, [&](Index begin, Index end) {
      const Index first = begin * kRun, count = std::min(columns, end * kRun) - first;
      for (Index row = 0; row < rows; ++row) {
        fill_row(total + first, count, [=](Index i, Index left) {
          return load(total + first + i, left) + terms.get(row * matrix.row_step + first + i, left);
        });
      }
    });
  }

  Call& call_;
  Index count_, classes_, width_;
  const float* g_;
  const Index* labels_;
  Matrix x_, w_, bias_{};
  float *losses_, *gradients_[3] = {};
};

Kernel make(const Attributes& attributes) {
  const Settings settings{attributes.integer("ignored"), attributes.integer("rounds") != 0,
                          attributes.integer("narrow") != 0, attributes.integers("wanted")};
  return [=](Call& call) { OutputLayer(settings, call).run(); };
}

const Operator kOperator{"OutputLayer", make};

}  // namespace
}  // namespace tilegrad
