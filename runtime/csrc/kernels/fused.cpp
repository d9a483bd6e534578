// Runs a chain of element-wise operators block by block, so that nothing between them is stored.

#include <iterator>

#include "normal.h"

namespace tilegrad {
namespace {

constexpr Index kBlock = 512, kAhead = 2 * kBlock;
constexpr float kGeluScale = 0.797884561f, kGeluCubic = 0.044715f;

// Inside a chain, all are floats, and a boolean is 0 or 1.
using Function = void (*)(const float*, const float*, const float*, float*, Index);

template <Floats (*Element)(Floats, Floats)>
[[gnu::flatten]] void over_block(const float* a, const float* b, const float*, float* to,
                                 Index count) {
  constexpr Index kTogether = 4;  // vectors, whose long chains of instructions then overlap
  Index i = 0;
  for (; i + kTogether * kLanes <= count; i += kTogether * kLanes) {
    Floats results[kTogether];
#pragma GCC unroll 4
    for (Index j = 0, at = i; j < kTogether; ++j, at += kLanes)
      results[j] = Element(load(a + at), load(b + at));
#pragma GCC unroll 4
    for (Index j = 0, at = i; j < kTogether; ++j, at += kLanes) {
      prefetch(a, at + kAhead), prefetch(b, at + kAhead), prefetch(to, at + kAhead);
      store(to + at, results[j]);
    }
  }
  for (; i < count; i += kLanes)
    store(to + i, Element(load(a + i, count - i, 1), load(b + i, count - i, 1)), count - i);
}

void select(const float* condition, const float* a, const float* b, float* to, Index count) {
  fill_row(to, count, [=](Index i, Index left) {
    return load(condition + i, left) != 0 ? load(a + i, left) : load(b + i, left);
  });
}

Floats truth(Ints mask) { return Floats(mask & Ints(splat(1))); }
Floats less(Floats a, Floats b) { return truth(a < b); }
Floats at_most(Floats a, Floats b) { return truth(a <= b); }
Floats equal(Floats a, Floats b) { return truth(a == b); }
Floats opposite(Floats x, Floats) { return 1 - x; }
Floats either(Floats a, Floats b) { return truth(a + b > 0); }
Floats same(Floats x, Floats) { return x; }

Floats narrowed(Floats x, Floats) { return rounded(x); }

Floats gelu_gate(Floats x) { return sigmoid((x + x * x * x * kGeluCubic) * (2 * kGeluScale)); }

Floats add(Floats a, Floats b) { return a + b; }
Floats subtract(Floats a, Floats b) { return a - b; }
Floats multiply(Floats a, Floats b) { return a * b; }
Floats divide(Floats a, Floats b) { return a / b; }
Floats negate(Floats x, Floats) { return -x; }
Floats square_root(Floats x, Floats) { return root(x); }
Floats rectify(Floats x, Floats) { return relu(x); }
Floats relu_grad(Floats g, Floats y) { return y <= 0 ? Floats{} : g; }
Floats logistic(Floats x, Floats) { return sigmoid(x); }
Floats squash(Floats x, Floats) { return hyperbolic_tangent(x); }
Floats gelu(Floats x, Floats) { return x * normal_below(x); }
Floats gelu_grad(Floats g, Floats x) { return g * gelu_slope(x); }
Floats tanh_gelu(Floats x, Floats) { return x * gelu_gate(x); }
Floats tanh_gelu_grad(Floats g, Floats x) {
  const Floats gate = gelu_gate(x), slope = (x * x * (3 * kGeluCubic) + 1) * (2 * kGeluScale);
  return g * gate * (1 + x * gelu_gate(-x) * slope);
}

// In the order of INSTRUCTIONS in backends/cpu/fusion.py. The first ones give booleans, and the
// next bfloat16.
constexpr Index kPredicates = 6, kNarrowing = 6;
constexpr Function kFunctions[] = {
    over_block<less>,      over_block<at_most>,   over_block<equal>,          over_block<opposite>,
    over_block<multiply>,  over_block<either>,    over_block<narrowed>,       select,
    over_block<same>,      over_block<add>,       over_block<subtract>,       over_block<multiply>,
    over_block<divide>,    over_block<negate>,    over_block<square_root>,    over_block<rectify>,
    over_block<relu_grad>, over_block<logistic>,  over_block<squash>,         over_block<gelu>,
    over_block<gelu_grad>, over_block<tanh_gelu>, over_block<tanh_gelu_grad>,
};

template <typename T>
void widen(const T* from, Index count, float* to) {
  std::copy_n(from, count, to);
}

void widen(const BFloat16* from, Index count, float* to) {
  fill_row(to, count,
           [=](Index i, Index left) { return prefetch(from, i + kAhead), load(from + i, left); });
}

void narrow(const float* from, Index count, float* exact, BFloat16* to) {
  fill_row(exact, count, [=](Index i, Index left) {
    const Floats x = rounded(load(from + i, left));
    prefetch(from, i + kAhead), prefetch(to, i + kAhead), store_exact(to + i, x, left);
    return x;
  });
}

// Element i of the result reads element (i / inner) % count of an operand.
template <typename T>
void broadcast(const T* from, Index count, Index inner, Index start, Index length, float* to) {
  Index at = start / inner % count;
  for (Index done = 0, run; done < length; done += run) {
    if (inner == 1 && count > 1) {
      widen(from + at, run = std::min(count - at, length - done), to + done);
      at = 0;
    } else {
      run = count == 1 ? length : std::min(inner - (start + done) % inner, length - done);
      widen(from + at, 1, to + done);
      std::fill_n(to + done, run, float{to[done]});
      at = (at + 1) % count;
    }
  }
}

// An operand or an instruction's result. One that is not stored whole as floats has a block.
struct Slot {
  float* floats = nullptr;
  uint8_t* booleans = nullptr;
  BFloat16* halves = nullptr;
  Index count = 0;
};

// Values are numbered: the operands, then the instructions. An instruction is a function, three
// values, and its output or -1.
struct Fused {
  static constexpr size_t kWords = 5;

  explicit Fused(const Attributes& attributes)
      : shape(attributes.integers("shape")),
        inners(attributes.integers("inners")),
        program(attributes.integers("program")) {
    require(!shape.empty(), "the shape is missing");
    shape.erase(shape.begin());  // a list cannot be empty, so it starts with a filler
    require(program.size() % kWords == 0, "the program is cut short");
    for (const Index inner : inners) require(inner > 0, "an operand's layout is invalid");
    for (size_t i = 0; i < program.size(); i += kWords) {
      require(all_below(&program[i], 1, std::size(kFunctions)) &&
                  all_below(&program[i + 1], 3, inners.size() + i / kWords),
              "the program is invalid");
    }
  }

  void find_slots(Call& call) {
    slots.resize(inners.size() + program.size() / kWords);
    for (size_t i = 0; i < inners.size(); ++i) {
      const Tensor& operand = call.input(i);
      require((slots[i].count = operand.size()) > 0, "an operand is empty");
      if (operand.type == Type::kBool) {
        slots[i].booleans = static_cast<uint8_t*>(operand.data);
      } else if (operand.type == Type::kBFloat16) {
        slots[i].halves = operand.as<BFloat16>(operand.size());
      } else {
        slots[i].floats = operand.as<float>(operand.size());
      }
    }
    for (size_t i = 0; i < program.size(); i += kWords) {
      Slot& slot = slots[inners.size() + i / kWords];
      const Index output = program[i + kWords - 1];
      slot.count = product(shape);
      if (output >= 0 && program[i] < kPredicates)
        slot.booleans = call.output<uint8_t>(output, shape);
      if (output >= 0 && program[i] == kNarrowing)
        slot.halves = call.output<BFloat16>(output, shape);
      if (output >= 0 && program[i] > kNarrowing) slot.floats = call.output<float>(output, shape);
    }
  }

  void operator()(Call& call) {
    find_slots(call);
    const Index size = product(shape), operands = inners.size(), values = slots.size();
    call.in_ranges(size, 1, [&](Index begin, Index end) {
      const Scratch blocks(values * kBlock);
      for (Index start = begin; start < end; start += kBlock) {
        const Index length = std::min(kBlock, end - start);
        const auto place = [&](Index i) {
          return slots[i].floats && slots[i].count == size ? slots[i].floats + start
                                                           : blocks.data() + i * kBlock;
        };
        for (Index i = 0; i < operands; ++i) {
          const auto& [floats, booleans, halves, count] = slots[i];
          if (count == 1 && start > begin) continue;
          if (booleans) broadcast(booleans, count, inners[i], start, length, place(i));
          if (halves) broadcast(halves, count, inners[i], start, length, place(i));
          if (floats && count != size) broadcast(floats, count, inners[i], start, length, place(i));
        }
        for (Index i = operands; i < values; ++i) {
          const Index* words = &program[(i - operands) * kWords];
          float* result = place(i);
          if (slots[i].halves) {
            narrow(place(words[1]), length, result, slots[i].halves + start);
            continue;
          }
          kFunctions[words[0]](place(words[1]), place(words[2]), place(words[3]), result, length);
          if (uint8_t* booleans = slots[i].booleans) {
            for (Index j = 0; j < length; ++j) booleans[start + j] = result[j] != 0;
          }
        }
      }
    });
  }

  Shape shape, inners, program;
  std::vector<Slot> slots;
};

const Operator kOperator{"Fused",
                         [](const Attributes& attributes) -> Kernel { return Fused(attributes); }};

}  // namespace
}  // namespace tilegrad
