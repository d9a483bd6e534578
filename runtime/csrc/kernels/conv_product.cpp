// Convolution as a product of [filter] by [channel, tap] and [channel, tap] by [image, place].
// The groups are its batch.

#include "convolution.h"
#include "multiplication.h"

namespace tilegrad {
namespace {

// All the images, in their own type.
class Staged {
 public:
  Staged(Call& call, const Convolution& c)
      : c_(c),
        planes_(c.batch * c.groups * c.depth),
        images_(c.x),
        memory_(c.plan.stages_as_it_is()
                    ? 0
                    : ceil_div(planes_ * c.plan.staged * c.x.width(), sizeof(float))) {
    if (c.plan.stages_as_it_is()) return;
    images_.data = memory_.data();
    c.x.typed([&](auto* from) {
      call.in_ranges(planes_, c.plan.staged, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
          auto* to = static_cast<decltype(from)>(images_.data) + i * c.plan.staged;
          std::memset(to, 0, c.plan.staged * sizeof *to);
          c.plan.stage(from + i * c.area, to);
        }
      });
    });
  }

  // It serves until the next call.
  Operand windows(const Part& part) {
    const Index of_group = c_.depth * c_.plan.staged;
    places_ = repeated(part.sources, c_.batch, c_.groups * of_group);
    return {images_, part.offsets, places_, of_group};
  }

 private:
  const Convolution& c_;
  Index planes_;
  Numbers images_;
  Scratch memory_;
  Shape places_;
};

Operand weights_of(const Convolution& c) {
  return {{c.w.data, c.w.type, c.depth * c.taps, 1}, c.filters * c.depth * c.taps};
}

// Each image is a plain matrix, and they are the batch.
void convolve_pointwise(Call& call, const Convolution& c) {
  const Matrix weights =
      c.transposed ? Matrix{c.w.data, c.w.type, 1, c.filters} : weights_of(c).matrix;
  Multiplication{c.batch,
                 c.filters,
                 c.plane,
                 c.depth,
                 c.rounds,
                 weights,
                 {{c.x.data, c.x.type, c.plane, 1}, c.depth * c.plane},
                 {{c.y.data, c.y.type, c.plane, 1}, c.filters * c.plane},
                 Matrix{c.bias.data, c.bias.type, 1, 0}}
      .run(call);
}

}  // namespace

void convolve_as_product(Call& call, const Convolution& c) {
  if (c.taps == 1 && c.groups == 1 && c.plan.parts.size() == 1 && c.plane >= 128 &&
      c.plan.stages_as_it_is() && c.plane == c.area)
    return convolve_pointwise(call, c);
  Staged staged(call, c);
  for (const Part& part : c.plan.parts) {
    const ByFilter result(c, part);
    Multiplication m{c.groups,
                     c.filters,
                     static_cast<Index>(result.places.size()),
                     static_cast<Index>(part.offsets.size()),
                     c.rounds,
                     weights_of(c),
                     staged.windows(part),
                     result.operand,
                     {{c.bias.data, c.bias.type, 1, 0}, c.filters}};
    const Shape lines = repeated({0}, c.filters, c.taps),
                places = repeated(part.taps, c.depth, c.filters * c.taps);
    const Index period = part.taps.size();
    if (c.transposed) m.a = {c.w, lines, places, c.depth * c.filters * c.taps, period};
    m.run(call);
  }
}

void weight_gradient_as_product(Call& call, const Convolution& c) {
  Staged staged(call, c);
  const ByFilter gradient(c, c.plan.parts[0]);
  Multiplication{c.groups,
                 c.filters,
                 c.depth * c.taps,
                 c.batch * c.plane,
                 c.rounds,
                 gradient.operand,
                 staged.windows(c.plan.parts[0]).transposed(),
                 weights_of(c)}
      .run(call);
}

}  // namespace tilegrad
