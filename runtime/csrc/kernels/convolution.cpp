// The operators for a convolution, transposed or not, and for its weight's gradient.

#include "convolution.h"

#include <memory>

#include "multiplier.h"

namespace tilegrad {
namespace {

bool is_depthwise(const Convolution& c) {
  return c.depth == 1 && c.filters == 1 && 2 * c.groups >= kLanes;
}

// Packing the windows repays with enough filters, and sooner where products are fast.
bool is_product(const Convolution& c) {
  const Index least = Multiplier::splitting().splits() ? 64 : c.plane < 64 ? 32 : 256;
  if (c.groups == 1 && (c.taps == 1 || c.plane < kLanes)) return true;
  return c.rounds || (c.filters >= least && c.depth * c.taps >= 32);
}

class Settings {
 public:
  Settings(const Attributes& attributes, bool channels_last)
      : windows_(attributes),
        groups_(attributes.integer("group")),
        rounds_(attributes.integer("rounds")),
        narrow_(attributes.integer("narrow")),
        channels_last_(channels_last) {
    require(groups_ > 0, "there is no group");
  }

  void convolve(Call& call, const Shape& sizes, bool transposed) {
    const Tensor input = image(call, 0), &weight = call.input(1);
    check_ranks(input, weight);
    require(sizes.size() == windows_.kernel.size() && product(sizes) > 0, "the sizes are invalid");
    const Index channels = transposed ? weight.shape[1] * groups_ : weight.shape[0];
    Shape shape = sizes;
    shape.insert(shape.begin(), {input.shape[0], channels});
    Shape stored = shape;
    if (channels_last_) std::rotate(stored.begin() + 1, stored.begin() + 2, stored.end());
    const Numbers y = Numbers::output(call, 0, stored, narrow_);
    const Numbers bias = call.input_count() > 2 ? Numbers::of(call.input(2), channels) : Numbers{};
    const Index plane = channels_last_ ? 1 : product(sizes);
    if (!input.size()) return fill(y, product(shape) / plane, channels, plane, bias);
    Convolution c = described(input, shape, transposed);
    c.w = Numbers::of(weight, channels * c.depth * c.taps), c.bias = bias, c.y = y;
    if (channels_last_) return convolve_depthwise(call, c);
    if (convolve_by_winograd(call, c)) return;
    if (convolve_in_pairs(call, c)) return;
    (is_depthwise(c) ? convolve_depthwise
     : is_product(c) ? convolve_as_product
                     : convolve_directly)(call, c);
  }

  void weight_gradient(Call& call) {
    const Tensor input = image(call, 0), gradient = image(call, 1);
    check_ranks(input, gradient);
    Shape shape = windows_.kernel;
    shape.insert(shape.begin(), {gradient.shape[1], input.shape[1] / groups_});
    const Numbers w = Numbers::output(call, 0, shape, narrow_);
    if (!input.size() || !gradient.size()) return fill(w, 1, 1, product(shape), {});
    Convolution c = described(input, gradient.shape, false);
    c.w = w, c.y = Numbers::of(gradient, c.batch * groups_ * c.filters * c.plane);
    if (channels_last_) return weight_gradient_depthwise(call, c);
    if (weight_gradient_by_winograd(call, c)) return;
    if (weight_gradient_in_pairs(call, c)) return;
    (is_depthwise(c) ? weight_gradient_depthwise
     : is_product(c) ? weight_gradient_as_product
                     : weight_gradient_directly)(call, c);
  }

 private:
  // With the shape that it would have if its channels came first.
  Tensor image(const Call& call, size_t position) const {
    Tensor x = call.input(position);
    if (channels_last_ && x.shape.size() > 1)
      std::rotate(x.shape.begin() + 1, x.shape.end() - 1, x.shape.end());
    return x;
  }

  void check_ranks(const Tensor& first, const Tensor& second) const {
    const size_t rank = windows_.kernel.size() + 2;
    require(first.shape.size() == rank && second.shape.size() == rank,
            "an operand has the wrong rank");
  }

  static void fill(Numbers y, Index planes, Index channels, Index plane, Numbers bias) {
    for (Index i = 0; i < planes; ++i) {
      const Floats value = splat(bias.data ? bias.get(i % channels, 1)[0] : 0);
      for (Index j = 0; j < plane; j += kLanes) y.put(i * plane + j, value, plane - j);
    }
  }

  Convolution described(const Tensor& input, const Shape& result, bool transposed) {
    require(input.shape[1] % groups_ == 0 && result[1] % groups_ == 0, "the groups are uneven");
    const Index depth = input.shape[1] / groups_;
    require(!channels_last_ || (depth == 1 && result[1] == groups_), "it must be depthwise");
    const Shape sizes(result.begin() + 2, result.end());
    if (!plan_ || !plan_->serves(input.shape, sizes))
      plan_ = std::make_shared<Plan>(windows_, input.shape, sizes, depth, transposed);
    return {*plan_,
            input.shape[0],
            groups_,
            depth,
            result[1] / groups_,
            product(windows_.kernel),
            product(input.shape, 2),
            product(sizes),
            transposed,
            rounds_,
            Numbers::of(input, input.size()),
            {},
            {},
            {},
            channels_last_};
  }

  Windows windows_;
  Index groups_;
  bool rounds_, narrow_, channels_last_;
  std::shared_ptr<Plan> plan_;
};

template <bool ChannelsLast>
Kernel convolution(const Attributes& attributes) {
  return [settings = Settings(attributes, ChannelsLast), sizes = attributes.integers("sizes"),
          transposed = attributes.integer("transposed")](Call& call) mutable {
    settings.convolve(call, sizes, transposed);
  };
}

template <bool ChannelsLast>
Kernel weight_gradient(const Attributes& attributes) {
  return [settings = Settings(attributes, ChannelsLast)](Call& call) mutable {
    settings.weight_gradient(call);
  };
}

const Operator kOperators[] = {
    {"Convolution", convolution<false>},
    {"ConvolutionChannelsLast", convolution<true>},
    {"ConvolutionGradWeight", weight_gradient<false>},
    {"ConvolutionGradWeightChannelsLast", weight_gradient<true>},
};

}  // namespace
}  // namespace tilegrad
