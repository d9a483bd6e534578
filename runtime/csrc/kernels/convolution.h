// The ways to compute a convolution, and its weight's gradient.
#pragma once

#include "bfloat16.h"
#include "operand.h"
#include "staging.h"

namespace tilegrad {

// The gradient reads `y`, as the result's gradient, and writes `w`.
struct Convolution {
  const Plan& plan;
  Index batch, groups, depth, filters;  // the last two in each group
  Index taps, area, plane;              // of the kernel, the input and the result
  bool transposed, rounds;
  Numbers x, w, bias, y;
  bool channels_last;  // of `x` and `y`, which only a depthwise convolution may have
};

// Of a tensor like the result.
struct ByFilter {
  ByFilter(const Convolution& c, const Part& part)
      : lines(repeated({0}, c.filters, c.plane)),
        places(repeated(part.targets, c.batch, c.groups * c.filters * c.plane)),
        operand(c.y, lines, places, c.filters * c.plane) {}

  Shape lines, places;
  Operand operand;
};

// With many channels and filters of 3x3. These say whether the convolution suits them, and the
// result is finite. If it is not, another way keeps the signs of infinities.
bool convolve_by_winograd(Call&, const Convolution&);
bool weight_gradient_by_winograd(Call&, const Convolution&);

// In bfloat16, where vectors multiply pairs. These say whether the convolution suits them.
bool convolve_in_pairs(Call&, const Convolution&);
bool weight_gradient_in_pairs(Call&, const Convolution&);

// With many filters, as a matrix product.
void convolve_as_product(Call&, const Convolution&);
void weight_gradient_as_product(Call&, const Convolution&);

// With one filter for each channel.
void convolve_depthwise(Call&, const Convolution&);
void weight_gradient_depthwise(Call&, const Convolution&);

// Otherwise, in float32 alone.
void convolve_directly(Call&, const Convolution&);
void weight_gradient_directly(Call&, const Convolution&);

}  // namespace tilegrad
