// Transpose, on all threads.

#include "bfloat16.h"
#include "transposing.h"
#include "windows.h"

namespace tilegrad {
namespace {

constexpr size_t kMostAtOnce = 256;  // elements

struct Stride {
  Index size, from, to;
};

// In the result's order, without those of size 1, and with neighbours that stay so joined.
std::vector<Stride> strides_of(const Shape& shape, const Shape& order) {
  std::vector<Stride> axes;
  Index to = product(shape);
  for (const Index axis : order) {
    const Stride own{shape[axis], product(shape, axis + 1), to /= shape[axis]};
    if (own.size == 1) continue;
    if (!axes.empty() && axes.back().from == own.size * own.from) {
      axes.back() = {axes.back().size * own.size, own.from, own.to};
    } else {
      axes.push_back(own);
    }
  }
  if (axes.empty()) axes.push_back({1, 1, 1});
  return axes;
}

// Calls `action(offset in the input, offset in the result)` for each place along these axes.
template <typename Action>
void each_place(Call& call, const std::vector<Stride>& axes, Index cost, const Action& action) {
  Index count = 1;
  for (const Stride& axis : axes) count *= axis.size;
  call.in_ranges(count, cost, [&](Index begin, Index end) {
    const Stride last = axes.empty() ? Stride{1, 0, 0} : axes.back();
    while (begin < end) {
      Index from = 0, to = 0, rest = begin;
      for (auto axis = axes.rbegin(); axis != axes.rend(); rest /= axis++->size)
        from += rest % axis->size * axis->from, to += rest % axis->size * axis->to;
      const Index stop = std::min(end, (begin / last.size + 1) * last.size);
      for (; begin < stop; ++begin, from += last.from, to += last.to) action(from, to);
    }
  });
}

template <typename T>
void permute(Call& call, std::vector<Stride> axes, const T* x, T* y) {
  const Stride rows = axes.back();
  axes.pop_back();
  if (rows.from == 1) {
    Shape starts{0};  // short rows are taken many at a time
    for (; !axes.empty() && axes.back().size * starts.size() * rows.size <= kMostAtOnce;
         axes.pop_back())
      starts = repeated(starts, axes.back().size, axes.back().from);
    return each_place(call, axes, starts.size() * rows.size, [&](Index from, Index to) {
      const Index size = rows.size;
      for (const Index start : starts) copy_row(x + from + start, size, y + to), to += size;
    });
  }
  const auto found = std::find_if(axes.begin(), axes.end(), [](Stride s) { return s.from == 1; });
  const Stride columns = *found;
  constexpr Index kBand = 16 * kLanes;  // of columns
  axes.erase(found);
  axes.push_back({ceil_div(columns.size, kBand), kBand, kBand * columns.to});
  each_place(call, axes, rows.size * std::min(kBand, columns.size), [=](Index from, Index to) {
    const Index width = std::min(kBand, columns.size - from % columns.size);
    transpose(x + from, rows.from, rows.size, width, y + to, columns.to, rows.size);
  });
}

Kernel make(const Attributes& attributes) {
  return [order = attributes.integers("perm")](Call& call) {
    const Tensor& input = call.input(0);
    Shape shape, sorted(input.shape.size());
    std::iota(sorted.begin(), sorted.end(), 0);
    require(std::is_permutation(order.begin(), order.end(), sorted.begin(), sorted.end()),
            "the order of the axes is invalid");
    for (const Index axis : order) shape.push_back(input.shape[axis]);
    Numbers::of(input, input.size()).typed([&](auto* x) {
      permute(call, strides_of(input.shape, order), x,
              static_cast<decltype(x)>(call.output<void>(0, shape)));
    });
  };
}

const Operator kOperator{"Permutation", make};

}  // namespace
}  // namespace tilegrad
