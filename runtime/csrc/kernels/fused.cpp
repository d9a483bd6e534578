// Runs a chain of element-wise operators block by block, so that nothing between them is stored.

#include <cmath>
#include <iterator>

#include "functions.h"

namespace tilegrad {
namespace {

constexpr Index kBlock = 512;
constexpr float kGeluScale = 0.797884561f, kGeluCubic = 0.044715f;

using Function = void (*)(const float*, const float*, float*, Index);

template <Floats (*Element)(Floats, Floats)>
void over_block(const float* a, const float* b, float* to, Index count) {
  fill_row(to, count, [=](Index i, Index left) {
    return Element(load(a + i, left, 1), load(b + i, left, 1));
  });
}

Floats gelu_gate(Floats x) { return sigmoid((x + x * x * x * kGeluCubic) * (2 * kGeluScale)); }

Floats add(Floats a, Floats b) { return a + b; }
Floats subtract(Floats a, Floats b) { return a - b; }
Floats multiply(Floats a, Floats b) { return a * b; }
Floats divide(Floats a, Floats b) { return a / b; }
Floats negate(Floats x, Floats) { return -x; }
Floats root(Floats x, Floats) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
}
Floats rectify(Floats x, Floats) { return relu(x); }
Floats relu_grad(Floats g, Floats y) { return y <= 0 ? Floats{} : g; }
Floats logistic(Floats x, Floats) { return sigmoid(x); }
Floats squash(Floats x, Floats) { return hyperbolic_tangent(x); }
Floats gelu(Floats x, Floats) { return x * standard_normal(x).below; }
Floats gelu_grad(Floats g, Floats x) {
  const Normal normal = standard_normal(x);
  return g * (normal.below + x * normal.density);
}
Floats tanh_gelu(Floats x, Floats) { return x * gelu_gate(x); }
Floats tanh_gelu_grad(Floats g, Floats x) {
  const Floats gate = gelu_gate(x), slope = (x * x * (3 * kGeluCubic) + 1) * (2 * kGeluScale);
  return g * gate * (1 + x * gelu_gate(-x) * slope);
}

// In the order of INSTRUCTIONS in backends/fusion.py.
constexpr Function kFunctions[] = {
    over_block<add>,       over_block<subtract>,       over_block<multiply>, over_block<divide>,
    over_block<negate>,    over_block<root>,           over_block<rectify>,  over_block<relu_grad>,
    over_block<logistic>,  over_block<squash>,         over_block<gelu>,     over_block<gelu_grad>,
    over_block<tanh_gelu>, over_block<tanh_gelu_grad>,
};

// Element i of the result reads element (i / inner) % count of an operand.
void broadcast(const float* from, Index count, Index inner, Index start, Index length, float* to) {
  Index at = start / inner % count;
  for (Index done = 0, run; done < length; done += run) {
    if (inner == 1 && count > 1) {
      std::copy_n(from + at, run = std::min(count - at, length - done), to + done);
      at = 0;
    } else {
      run = count == 1 ? length : std::min(inner - (start + done) % inner, length - done);
      std::fill_n(to + done, run, from[at]);
      at = (at + 1) % count;
    }
  }
}

// Values are numbered: the operands, then the instructions. An instruction is a function, two
// values, and its output or -1.
struct Fused {
  explicit Fused(const Attributes& attributes)
      : shape(attributes.integers("shape")),
        inners(attributes.integers("inners")),
        program(attributes.integers("program")) {
    require(!shape.empty(), "the shape is missing");
    shape.erase(shape.begin());  // a list cannot be empty, so it starts with a filler
    require(program.size() % 4 == 0, "the program is cut short");
    for (const Index inner : inners) require(inner > 0, "an operand's layout is invalid");
    for (size_t i = 0; i < program.size(); i += 4) {
      require(all_below(&program[i], 1, std::size(kFunctions)) &&
                  all_below(&program[i + 1], 2, inners.size() + i / 4),
              "the program is invalid");
    }
  }

  void operator()(Call& call) const {
    const Index size = product(shape), operands = inners.size(),
                values = operands + program.size() / 4;
    std::vector<float*> whole(values);
    Shape counts(operands);
    for (Index i = 0; i < operands; ++i) {
      const Tensor operand = call.input(i);
      whole[i] = operand.as<float>(counts[i] = operand.size());
      require(counts[i] > 0 || size == 0, "an operand is empty");
    }
    for (Index i = operands; i < values; ++i) {
      if (const Index output = program[(i - operands) * 4 + 3]; output >= 0)
        whole[i] = call.output<float>(output, shape);
    }
    call.in_ranges(size, 1, [&](Index begin, Index end) {
      float* blocks = scratch<Fused>(values * kBlock);
      for (Index start = begin; start < end; start += kBlock) {
        const Index length = std::min(kBlock, end - start);
        const auto place = [&](Index i) {
          return whole[i] && (i >= operands || counts[i] == size) ? whole[i] + start
                                                                  : blocks + i * kBlock;
        };
        for (Index i = 0; i < operands; ++i) {
          if (counts[i] != size && (counts[i] > 1 || start == begin))
            broadcast(whole[i], counts[i], inners[i], start, length, place(i));
        }
        for (Index i = operands; i < values; ++i) {
          const Index* instruction = &program[(i - operands) * 4];
          kFunctions[instruction[0]](place(instruction[1]), place(instruction[2]), place(i),
                                     length);
        }
      }
    });
  }

  Shape shape, inners, program;
};

const Operator kOperator{
    "Fused", {}, [](const Attributes& attributes) -> Kernel { return Fused(attributes); }};

}  // namespace
}  // namespace tilegrad
