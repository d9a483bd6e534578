// Chooses how a matrix product or convolution is divided over tiles and over time.
#pragma once

#include <array>
#include <cstdint>

namespace tilegrad {

using Count = std::int64_t;
using Pair = std::array<Count, 2>;

// What the planner must know of a chip, for one element type and partials type.
struct Machine {
  Count tiles, workers;
  Count element_bytes, partial_bytes;
  Count panel_inputs, panel_outputs, row_cycles;  // the matrix unit
  double panel_cycles, run_cycles, launch_cycles, sync_cycles;
  double vector_macs;                 // per cycle, without the matrix unit
  double exchange_bytes, copy_bytes;  // per cycle
  double reduction_bytes;             // of partial sums, per cycle
};

// A matrix product has one tap, and its rows as the batch.
struct Product {
  Count groups, batch, inputs, outputs;
  Pair field, kernel, stride;  // `field` counts the windows
  bool transposed;             // the windows are written, not read
  bool of_weights;             // the sum is over the windows, and the result is the kernel
};

struct Plan {
  bool matrix_unit = true, swapped = false, expanded = false;
  Count group_split = 1, row_split = 1, input_split = 1, output_split = 1;
  Count serial_inputs = 1, serial_outputs = 1;
  double exchange = 0, multiply = 0, reduce = 0, sync = 0;  // cycles of the slowest tile
  Count scratch = 0;                                        // bytes on each tile that is used

  double cycles() const { return exchange + multiply + reduce + sync; }
  Count tiles() const { return group_split * row_split * input_split * output_split; }
};

// One tile's cycles to pass `rows` rows, in `runs` contiguous runs, through each of `panels`.
double matrix_unit_cycles(const Machine& machine, Count panels, Count rows, Count runs);

// The fastest plan whose scratch is within `limit`, or else the one with the least scratch.
Plan plan_product(const Machine& machine, const Product& product, Count limit);

}  // namespace tilegrad
