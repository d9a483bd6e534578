// The geometry of a window that slides over any number of spatial axes.
#pragma once

#include "lanes.h"

namespace tilegrad {

constexpr Index kLeastTasks = 8;

// The flat offsets, in an array of `sizes`, of a grid of `counts` points that lie `steps` apart.
inline Shape grid_offsets(const Shape& sizes, const Shape& counts, const Shape& steps) {
  Shape offsets{0};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    Shape longer;
    longer.reserve(offsets.size() * counts[axis]);
    for (const Index outer : offsets) {
      for (Index i = 0; i < counts[axis]; ++i)
        longer.push_back(outer * sizes[axis] + i * steps[axis]);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

// `places`, `count` times, each `step` further on.
inline Shape repeated(const Shape& places, Index count, Index step) {
  Shape all(count * places.size());
  for (Index i = 0, at = 0; i < count; ++i) {
    for (const Index place : places) all[at++] = i * step + place;
  }
  return all;
}

struct Windows {
  explicit Windows(const Attributes& attributes)
      : kernel(attributes.integers("kernel_shape")),
        strides(attributes.integers("strides")),
        pads(attributes.integers("pads")),
        dilations(attributes.integers("dilations")) {
    const size_t rank = kernel.size();
    require(rank && strides.size() == rank && dilations.size() == rank && pads.size() == 2 * rank,
            "the window's attributes differ in rank");
    for (size_t axis = 0; axis < rank; ++axis) {
      require(std::min({kernel[axis], strides[axis], dilations[axis]}) > 0 &&
                  std::min(pads[axis], pads[rank + axis]) >= 0,
              "the window's attributes are out of range");
    }
  }

  Shape kernel, strides, pads, dilations;
};

// Where the windows lie in one padded plane of a [batch, channels, ...] tensor.
struct Plane {
  Plane(const Windows& windows, const Shape& shape) {
    const size_t rank = windows.kernel.size();
    require(shape.size() == rank + 2, "the input has the wrong rank");
    sizes.assign(shape.begin() + 2, shape.end());
    Index corner = 0;
    for (size_t axis = 0; axis < rank; ++axis) {
      padded.push_back(sizes[axis] + windows.pads[axis] + windows.pads[rank + axis]);
      const Index room = padded[axis] - (windows.kernel[axis] - 1) * windows.dilations[axis] - 1;
      require(room >= 0, "the kernel is larger than the padded input");
      counts.push_back(room / windows.strides[axis] + 1);
      corner = corner * padded[axis] + windows.pads[axis];
    }
    Shape row_counts = sizes;
    row_counts.back() = 1;
    rows = grid_offsets(padded, row_counts, Shape(rank, 1));
    for (Index& row : rows) row += corner;
  }

  // Copies a plane into the middle of a padded one.
  template <typename T>
  void embed(const T* plane, T* into) const {
    const Index width = sizes.back();
    for (size_t row = 0; row < rows.size(); ++row)
      copy_row(plane + row * width, width, into + rows[row]);
  }

  Shape sizes, padded, counts;
  Shape rows;  // where each row of the input starts
};

}  // namespace tilegrad
