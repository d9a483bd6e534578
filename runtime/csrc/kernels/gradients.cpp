// Sums, lookups and their gradients, where onnxruntime's are slow.

#include "functions.h"

namespace tilegrad {
namespace {

// Each task has partial sums of its own, and short ones keep the rounding small.
template <typename T>
void sum_columns(Call& call, const T* x, Index rows, Index columns, float* result) {
  constexpr Index kColumns = 2048, kRows = 64;
  const Index across = ceil_div(columns, kColumns), step = round_up(columns, 8);
  const Index parts =
      std::clamp<Index>(std::min(rows / kRows, rows * columns / 16384), 1, ceil_div(64, across));
  const Scratch memory(2 * parts * step);
  double* sums = reinterpret_cast<double*>(memory.data());
  call.in_ranges(
      parts * across, rows / parts * std::min(columns, kColumns), [&](Index task, Index last) {
        for (; task < last; ++task) {
          const Index part = task / across, first = task % across * kColumns,
                      width = std::min(kColumns, columns - first);
          double* own = sums + part * step + first;
          std::fill_n(own, width, 0.0);
          for (Index start = part * rows / parts, end = (part + 1) * rows / parts; start < end;
               start += kRows) {
            alignas(Floats) float few[kColumns];
            clear(few, round_up(width, kLanes));
            for (Index row = start; row < std::min(end, start + kRows); ++row) {
              each_vector(width, [&, from = x + row * columns + first](Index i, Index left) {
                prefetch(from, i + kColumns), store(few + i, load(few + i) + load(from + i, left));
              });
            }
            for (Index i = 0; i < width; ++i) own[i] += few[i];
          }
        }
      });
  call.in_ranges(columns, parts, [&](Index begin, Index end) {
    for (Index part = 1; part < parts; ++part) {
      for (Index i = begin; i < end; ++i) sums[i] += sums[part * step + i];
    }
    std::copy(sums + begin, sums + end, result + begin);
  });
}

template <typename T>
double row_sum_of_squares(const T* x, Index count) {
  return sum_over(count,
                  [=](Index i, Index left) { return load(x + i, left) * load(x + i, left); });
}

// Adds up the first and last axis of [outer, kept, inner], or the elements' squares.
template <typename T>
void sum(Call& call, Index outer, Index inner, const Shape& shape, bool squares) {
  constexpr Index kPart = 16 * kStretch;
  const Index kept = product(shape), size = outer * kept * inner;
  const T* x = call.input(0).as<T>(size);
  float* result = call.output<float>(0, shape);
  if (inner == 1 && !squares) return sum_columns(call, x, outer, kept, result);
  const auto of_row = squares ? row_sum_of_squares<T> : row_sum<T>;
  if (kept == 1 && size > kPart) {
    std::vector<double> parts(ceil_div(size, kPart));
    call.parallel(parts.size(), [&](Index i) {
      parts[i] = of_row(x + i * kPart, std::min(kPart, size - i * kPart));
    });
    *result = std::accumulate(parts.begin(), parts.end(), 0.0);
    return;
  }
  call.in_ranges(kept, outer * inner, [&](Index begin, Index end) {
    for (Index k = begin; k < end; ++k) {
      double all = 0;
      for (Index o = 0; o < outer; ++o) all += of_row(x + (o * kept + k) * inner, inner);
      result[k] = all;
    }
  });
}

// Takes elements along the last axis, which onnxruntime does with a call of memcpy for each.
void gather_columns(Call& call) {
  const Tensor &input = call.input(0), &index = call.input(1);
  require(!input.shape.empty(), "the input has no axis");
  const Index size = input.shape.back(), count = index.size();
  const float* x = input.as<float>(input.size());
  Shape columns(index.as<Index>(count), index.as<Index>(count) + count), shape = input.shape;
  for (Index& column : columns) column += column < 0 ? size : 0;
  require(all_below(columns.data(), count, size), "an index is out of range");
  shape.pop_back();
  shape.insert(shape.end(), index.shape.begin(), index.shape.end());
  float* result = call.output<float>(0, shape);
  call.in_ranges(input.size() / size, count, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) {
      for (Index i = 0; i < count; ++i) result[row * count + i] = x[row * size + columns[i]];
    }
  });
}

// One thread adds to each slab, in order, so repeated indices neither race nor round differently.
void gather_grad(Call& call, size_t axis, Index size) {
  const Tensor gradient = call.input(0), index = call.input(1);
  const size_t after = axis + index.shape.size();
  require(axis <= after && after <= gradient.shape.size() && size >= 0, "the axis is out of range");
  const Index slabs = product(gradient.shape, 0, axis), width = product(gradient.shape, after);
  const Index count = index.size();
  const float* g = gradient.as<float>(slabs * count * width);
  Shape rows(index.as<Index>(count), index.as<Index>(count) + count);
  for (Index& row : rows) row += row < 0 ? size : 0;
  require(all_below(rows.data(), count, size), "an index is out of range");

  Shape shape = gradient.shape;
  shape.insert(shape.erase(shape.begin() + axis, shape.begin() + after), size);
  float* result = call.output<float>(0, shape);
  const bool is_one_table = slabs == 1;  // as of an embedding, where clearing is most of the work
  if (is_one_table) {
    call.in_ranges(size * width, 1, [=](Index at, Index end) { clear(result + at, end - at); });
  }
  call.in_ranges(slabs, (count + size) * width, [&, width](Index begin, Index end) {
    for (Index slab = begin; slab < end; ++slab) {
      float* table = result + slab * size * width;
      if (!is_one_table) clear(table, size * width);
      for (Index i = 0; width == 1 && i < count; ++i) table[rows[i]] += g[slab * count + i];
      for (Index i = 0; width > 1 && i < count; ++i) {
        const float* from = g + (slab * count + i) * width;
        float* to = table + rows[i] * width;
        for (Index j = 0; j < width; ++j) to[j] += from[j];
      }
    }
  });
}

const Operator kOperators[] = {
    {"Sum",
     [](const Attributes& attributes) -> Kernel {
       const Index outer = attributes.integer("outer"), inner = attributes.integer("inner");
       Shape shape = attributes.integers("shape");
       require(!shape.empty(), "the shape is missing");
       shape.erase(shape.begin());  // a list cannot be empty, so it starts with a filler
       return [=, squares = attributes.integer("squares") != 0](Call& call) {
         (call.input(0).type == Type::kBFloat16 ? sum<BFloat16> : sum<float>)(call, outer, inner,
                                                                              shape, squares);
       };
     }},
    {"GatherColumns", [](const Attributes&) { return Kernel(gather_columns); }},
    {"GatherGrad",
     [](const Attributes& attributes) -> Kernel {
       const Index axis = attributes.integer("axis"), size = attributes.integer("size");
       return [=](Call& call) { gather_grad(call, axis, size); };
     }},
};

}  // namespace
}  // namespace tilegrad
