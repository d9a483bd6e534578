// Where a convolution's taps lie, channels first, in any number of dimensions.
//
// An image is first staged: padded, and split by the remainders of its stride. Every tap of the
// kernel is then a fixed offset, so a vector of neighbouring outputs needs plain loads alone.
#pragma once

#include "bfloat16.h"
#include "windows.h"

namespace tilegrad {

constexpr Index floor_div(Index a, Index b) { return (a - ((a % b) + b) % b) / b; }

// Along one axis, outputs `start + j * step` take tap `taps[t]` from `firsts[t] + j * stride`.
struct AxisPart {
  Index start, step, count;
  Shape taps, firsts;
};

struct Axis {
  Index size, output_size, kernel, stride, lowest = 0, extent = 1;
  std::vector<AxisPart> parts;
  Shape phases;  // the remainders that are staged

  void lay_out() {
    Index highest = 0;
    for (const AxisPart& part : parts) {
      for (const Index first : part.firsts) {
        lowest = std::min(lowest, floor_div(first, stride));
        if (phase_of(first) == static_cast<Index>(phases.size()))
          phases.push_back(remainder(first));
      }
      highest = std::max(highest, part.count);
      for (const Index first : part.firsts)
        highest = std::max(highest, floor_div(first, stride) + part.count);
    }
    extent = highest - lowest;
  }

  Index remainder(Index first) const { return first - floor_div(first, stride) * stride; }
  Index phase_of(Index first) const {
    return std::find(phases.begin(), phases.end(), remainder(first)) - phases.begin();
  }
};

inline Axis axis_of(const Windows& windows, size_t a, Index size, Index output_size,
                    bool transposed) {
  const Index stride = windows.strides[a], pad = windows.pads[a], dilation = windows.dilations[a];
  Axis axis{size, output_size, windows.kernel[a], transposed ? 1 : stride, 0, 1, {}, {}};
  const Index step = transposed ? stride : 1;
  for (Index start = 0; start < std::min(step, output_size); ++start) {
    AxisPart& part =
        axis.parts.emplace_back(AxisPart{start, step, ceil_div(output_size - start, step), {}, {}});
    for (Index tap = 0; tap < axis.kernel; ++tap) {
      const Index reach = transposed ? start + pad - tap * dilation : tap * dilation - pad;
      if (reach % step) continue;
      part.taps.push_back(tap);
      part.firsts.push_back(reach / step);
    }
  }
  axis.lay_out();
  return axis;
}

// Appends an axis to a list of flat positions.
template <typename Position>
void extend(Shape& flat, Index scale, Index count, const Position& position) {
  Shape longer;
  for (const Index outer : flat) {
    for (Index i = 0; i < count; ++i) longer.push_back(outer * scale + position(i));
  }
  flat = std::move(longer);
}

// The outputs that take the same taps. A transposed convolution has one for each remainder.
struct Part {
  Shape taps;              // in the kernel
  Shape offsets;           // in the staged image, by channel and tap
  Shape sources, targets;  // each output's place in a staged plane, and in the result's
  Index width;             // of a row of them
};

struct Run {
  Index from, to, count;
};

struct Plan {
  Plan(const Windows& windows, const Shape& input, const Shape& sizes, Index depth, bool transposed)
      : shape(input), output_sizes(sizes) {
    for (size_t a = 0; a < sizes.size(); ++a) {
      const Axis& axis = axes.emplace_back(axis_of(windows, a, input[a + 2], sizes[a], transposed));
      area *= axis.extent;
      staged *= axis.extent * axis.phases.size();
    }
    require(std::max(depth * staged, product(sizes)) < INT32_MAX, "an image is too large");
    if (staged) find_runs(0, 0, 0, 0);
    add_parts({}, depth);
  }

  bool serves(const Shape& input, const Shape& sizes) const {  // with any batch
    return sizes == output_sizes && std::equal(shape.begin() + 1, shape.end(), input.begin() + 1);
  }

  bool stages_as_it_is() const {
    return std::all_of(axes.begin(), axes.end(), [](const Axis& axis) {
      return axis.stride == 1 && axis.lowest == 0 && axis.extent == axis.size;
    });
  }

  void find_runs(size_t a, Index from, Index phase, Index to) {
    const Axis& axis = axes[a];
    for (size_t p = 0; p < axis.phases.size(); ++p) {
      const Index count = ceil_div(axis.size - axis.phases[p], axis.stride);
      const Run run{from * axis.size + axis.phases[p], to * axis.extent - axis.lowest,
                    std::min(count, axis.extent + axis.lowest)};
      const Index phases = phase * axis.phases.size() + p;
      if (a + 1 == axes.size()) {
        runs.push_back({run.from, phases * area + run.to, run.count});
      } else {
        for (Index i = 0; i < run.count; ++i)
          find_runs(a + 1, run.from + i * axis.stride, phases, run.to + i);
      }
    }
  }

  void add_parts(std::vector<const AxisPart*> chosen, Index depth) {
    if (chosen.size() < axes.size()) {
      const Axis& axis = axes[chosen.size()];
      chosen.push_back(nullptr);
      for (const AxisPart& part : axis.parts) {
        chosen.back() = &part;
        add_parts(chosen, depth);
      }
      return;
    }
    Shape taps{0}, phases{0}, shifts{0}, sources{0}, targets{0};
    for (size_t a = 0; a < axes.size(); ++a) {
      const Axis& axis = axes[a];
      const AxisPart& part = *chosen[a];
      const Index count = part.taps.size();
      extend(taps, axis.kernel, count, [&](Index t) { return part.taps[t]; });
      extend(phases, axis.phases.size(), count,
             [&](Index t) { return axis.phase_of(part.firsts[t]); });
      extend(shifts, axis.extent, count,
             [&](Index t) { return floor_div(part.firsts[t], axis.stride) - axis.lowest; });
      extend(sources, axis.extent, part.count, [&](Index j) { return j; });
      extend(targets, axis.output_size, part.count,
             [&](Index j) { return part.start + j * part.step; });
    }
    Part part{taps, {}, sources, targets, chosen.back()->count};
    for (Index c = 0; c < depth; ++c) {
      for (size_t t = 0; t < taps.size(); ++t)
        part.offsets.push_back(c * staged + phases[t] * area + shifts[t]);
    }
    parts.push_back(std::move(part));
  }

  template <typename T>
  void stage(const T* plane, T* to) const {
    const Index stride = axes.back().stride;
    const Index each = std::min<Index>(kLanes, ceil_div(2 * kLanes, stride));  // from two vectors
    const Ints lanes = lane_numbers() * static_cast<int32_t>(stride % (2 * kLanes));
    for (const Run& run : runs) {
      const T* from = plane + run.from;
      if (stride == 1) {
        copy_row(from, run.count, to + run.to);
        continue;
      }
      for (Index i = 0; i < run.count; i += each, from += each * stride) {
        const Index count = std::min(each, run.count - i), span = (count - 1) * stride + 1;
        const Floats later = span > kLanes ? load(from + kLanes, span - kLanes) : Floats{};
        store_exact(to + run.to + i, picked(load(from, span), later, lanes), count);
      }
    }
  }

  Shape shape, output_sizes;
  std::vector<Axis> axes;
  Index area = 1, staged = 1;
  std::vector<Run> runs;
  std::vector<Part> parts;
};

}  // namespace tilegrad
