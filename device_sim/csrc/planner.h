// Chooses how a matrix product or convolution is divided over tiles and over time.
#pragma once

#include <array>
#include <cstdint>

namespace tilegrad {

using Count = std::int64_t;
using Pair = std::array<Count, 2>;

// What the planner must know of a chip, for one element type and partials type.
struct Machine {
  Count tiles, workers, bus_tiles;
  Count interleaved_bytes;  // where the matrix unit's sums must lie
  Count element_bytes, partial_bytes;
  Count panel_inputs, panel_outputs, row_cycles;  // the matrix unit
  double panel_cycles, run_cycles, launch_cycles, sync_cycles, fragment_cycles;
  double vector_macs;                 // per cycle, without the matrix unit
  double exchange_bytes, copy_bytes;  // per cycle
  double reduction_bytes;             // of partial sums, per cycle
};

// What stays on its tiles where one plan serves all three passes of a layer.
enum class Resident { nothing, weights, result };

// A matrix product has one tap, and its rows as the batch.
struct Product {
  Count groups, batch, inputs, outputs;
  Pair field, kernel, stride;  // `field` counts the windows
  bool transposed;             // the windows are written, not read
  bool of_weights;             // the sum is over the windows, and the result is the kernel
  Resident resident;
};

struct Plan {
  bool matrix_unit = true, swapped = false, expanded = false;
  Count group_split = 1, row_split = 1, input_split = 1, output_split = 1;
  Count serial_inputs = 1, serial_outputs = 1;
  double exchange = 0, multiply = 0, reduce = 0, sync = 0;  // cycles of the slowest tile
  Count scratch = 0;                                        // bytes on each tile that is used
  Count most = 0;    // the scratch of the hungriest plan that is nearly as fast
  Count result = 0;  // of those, what the result can take over

  double cycles() const { return exchange + multiply + reduce + sync; }
  Count tiles() const { return group_split * row_split * input_split * output_split; }
};

// One tile's cycles to pass `rows` rows, in `runs` contiguous runs, through each of `panels`.
double matrix_unit_cycles(const Machine& machine, Count panels, Count rows, Count runs);

// The fastest plan whose scratch is within `limit`, or else the one with the least scratch.
// Its scratch is the mean over the plans that are nearly as fast, for a compiler may take any.
Plan plan_product(const Machine& machine, const Product& product, Count limit);

}  // namespace tilegrad
