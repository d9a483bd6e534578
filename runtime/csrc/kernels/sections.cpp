// Slice and Concat along one axis, on all threads.

#include "bfloat16.h"
#include "lanes.h"

namespace tilegrad {
namespace {

// A run of each row of a tensor, whose rows begin at the axis.
struct Section {
  Numbers first;
  Index length, step;
};

// Row i of the result is row i of each section in turn.
void gather_rows(Call& call, const std::vector<Section>& sections, const Shape& shape, Index axis) {
  constexpr Index kRun = 16384;  // a longer row is shared out too
  const Index rows = product(shape, 0, axis), width = product(shape, axis);
  const Index runs = ceil_div(width, kRun);
  Numbers::output(call, 0, shape, sections[0].first.is_narrow()).typed([&](auto* to) {
    call.in_ranges(rows * runs, std::min(width, kRun), [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index row = i / runs, low = i % runs * kRun;
        Index at = 0;
        for (const auto& [first, length, step] : sections) {
          const Index start = std::max(low, at), stop = std::min(low + kRun, at + length);
          const auto* from = static_cast<decltype(to)>(first.data) + row * step;
          if (start < stop) copy_row(from + (start - at), stop - start, to + row * width + start);
          at += length;
        }
      }
    });
  });
}

void cut(Call& call, Index axis, Index start, Index size) {
  const Tensor& x = call.input(0);
  Shape shape = x.shape;
  require(start >= 0 && size >= 0 && start + size <= shape.at(axis), "the bounds are invalid");
  shape[axis] = size;
  const Numbers first = Numbers::of(x, x.size()) + start * product(shape, axis + 1);
  gather_rows(call, {{first, product(shape, axis), product(x.shape, axis)}}, shape, axis);
}

void join(Call& call, Index axis) {
  Shape shape = call.input(0).shape;
  shape.at(axis) = 0;
  std::vector<Section> sections;
  for (size_t i = 0; i < call.input_count(); ++i) {
    const Tensor& x = call.input(i);
    require(x.type == call.input(0).type, "the types differ");
    shape[axis] += x.shape.at(axis);
    const Index length = x.shape[axis] * product(shape, axis + 1);
    sections.push_back({Numbers::of(x, product(shape, 0, axis) * length), length, length});
  }
  gather_rows(call, sections, shape, axis);
}

const Operator kOperators[] = {
    {"Section",
     [](const Attributes& given) -> Kernel {
       return [axis = given.integer("axis"), start = given.integer("start"),
               size = given.integer("size")](Call& call) { cut(call, axis, start, size); };
     }},
    {"Concatenation",
     [](const Attributes& given) -> Kernel {
       return [axis = given.integer("axis")](Call& call) { join(call, axis); };
     }},
};

}  // namespace
}  // namespace tilegrad
