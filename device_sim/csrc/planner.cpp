#include "planner.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace tilegrad {
namespace {

constexpr Count kVectorBytes = 8;
constexpr Count kWidestReduction = 32;  // partial sums from more tiles are added in two stages
constexpr Count kSerialSteps[] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256};

Count divide_up(Count a, Count b) { return (a + b - 1) / b; }

// The numbers of parts, up to `most`, that each give a smaller largest part than the one before.
std::vector<Count> useful_splits(Count size, Count most) {
  std::vector<Count> splits;
  for (Count parts = 1; parts <= std::min(size, most);) {
    splits.push_back(parts);
    const Count part = divide_up(size, parts);
    if (part == 1) break;
    parts = divide_up(size, part - 1);
  }
  return splits;
}

// One tile's share of the batch and the field.
struct Patch {
  Count tiles = 0, images = 0;
  Pair windows{};

  Count rows() const { return images * windows[0] * windows[1]; }

  // Positions that the tile must receive, its neighbours' borders included.
  Count reads(const Product& p, Count kernel_height) const {
    Count positions = images;
    for (int axis : {0, 1}) {
      const Count taps = axis ? p.kernel[1] : kernel_height;
      positions *= p.transposed ? windows[axis] + (taps - 1) / p.stride[axis]
                                : (windows[axis] - 1) * std::min(p.stride[axis], taps) + taps;
    }
    return positions;
  }
};

// For each number of tiles, the best way to deal the batch and the field to at most that many.
std::vector<Patch> best_patches(const Product& p, Count tiles) {
  std::vector<Patch> best(tiles + 1);
  const auto keep = [&p](Patch& held, const Patch& patch) {
    const auto burden = [&p](const Patch& x) { return 3 * x.rows() + x.reads(p, p.kernel[0]); };
    if (!held.tiles || burden(patch) < burden(held)) held = patch;
  };
  for (Count b : useful_splits(p.batch, tiles))
    for (Count h : useful_splits(p.field[0], tiles / b))
      for (Count w : useful_splits(p.field[1], tiles / (b * h)))
        keep(best[b * h * w], {b * h * w,
                               divide_up(p.batch, b),
                               {divide_up(p.field[0], h), divide_up(p.field[1], w)}});
  for (Count count = 2; count <= tiles; ++count) keep(best[count], best[count - 1]);
  return best;
}

// One tile's share of one serial step.
struct Share {
  Patch patch;
  Count groups, inputs, outputs, kernel_height;
};

class Search {
 public:
  Search(const Machine& machine, Count limit) : m_(machine), limit_(limit) {}

  // A loop only adds cycles, so longer ones are tried until the best plan stops improving.
  void consider(const Product& p, Plan plan) {
    const std::vector<Patch> patches = best_patches(p, m_.tiles);
    std::optional<Plan> found;
    int stale = 0;
    for (Count steps : kSerialSteps) {
      bool improved = false;
      for (bool over_inputs : {false, true}) {
        if (over_inputs && steps == 1) continue;
        plan.serial_inputs = over_inputs ? steps : 1;
        plan.serial_outputs = over_inputs ? 1 : steps;
        if (steps <= (over_inputs ? p.inputs : p.outputs))
          improved |= split_over_tiles(p, patches, plan, found);
      }
      stale = improved ? 0 : stale + 1;
      if (found->scratch <= limit_ && stale == 2) break;
    }
    keep(best_, *found);
  }

  Plan best() const { return *best_; }

 private:
  bool keep(std::optional<Plan>& held, const Plan& plan) const {
    const auto rank = [this](const Plan& x) {
      return std::tuple(std::max(x.scratch, limit_), x.cycles(), x.scratch);
    };
    if (held && rank(*held) <= rank(plan)) return false;
    held = plan;
    return true;
  }

  bool split_over_tiles(const Product& p, const std::vector<Patch>& patches, Plan plan,
                        std::optional<Plan>& found) const {
    const Count in_grain = plan.matrix_unit ? m_.panel_inputs : 1;
    const Count out_grain = plan.matrix_unit ? m_.panel_outputs : 1;
    const Count ins = divide_up(divide_up(p.inputs, plan.serial_inputs), in_grain);
    const Count outs = divide_up(divide_up(p.outputs, plan.serial_outputs), out_grain);
    bool improved = false;
    for (Count g : useful_splits(p.groups, m_.tiles))
      for (Count k : useful_splits(p.kernel[0], m_.tiles / g))
        for (Count i : useful_splits(ins, m_.tiles / (g * k)))
          for (Count o : useful_splits(outs, m_.tiles / (g * k * i))) {
            const Patch& patch = patches[m_.tiles / (g * k * i * o)];
            plan.group_split = g, plan.row_split = patch.tiles;
            plan.input_split = k * i, plan.output_split = o;
            cost(p,
                 {patch, divide_up(p.groups, g), divide_up(ins, i) * in_grain,
                  divide_up(outs, o) * out_grain, divide_up(p.kernel[0], k)},
                 plan);
            improved |= keep(found, plan);
          }
    return improved;
  }

  void cost(const Product& p, const Share& s, Plan& plan) const {
    const Count rows = s.patch.rows(), taps = s.kernel_height * p.kernel[1];
    const Count written = rows * (p.transposed ? p.stride[0] * p.stride[1] : 1);
    const Count weights = s.groups * taps * s.inputs * s.outputs;
    const Count results = s.groups * written * s.outputs;
    const Count activations = s.groups * s.inputs * s.patch.reads(p, s.kernel_height);
    const Count operands = (activations + (p.of_weights ? results : weights)) * m_.element_bytes;
    const Count partials = (p.of_weights ? weights : results) * m_.partial_bytes;
    const Count sharers = p.of_weights ? plan.row_split : plan.input_split;

    plan.exchange = operands / m_.exchange_bytes;
    plan.sync = m_.sync_cycles;
    plan.scratch = operands + partials;
    const Count runs = taps > 1 ? s.patch.images * s.patch.windows[0] : 0;
    if (plan.matrix_unit) {
      const Count panels = s.inputs / m_.panel_inputs * (s.outputs / m_.panel_outputs);
      plan.multiply = matrix_unit_cycles(m_, s.groups * taps * panels, rows, runs);
    } else {
      // The plain kernels cannot skip the gaps that a stride leaves.
      plan.multiply = m_.launch_cycles + weights * (written / m_.vector_macs + m_.run_cycles);
    }

    const bool narrows = m_.partial_bytes != m_.element_bytes;
    plan.reduce = narrows ? m_.launch_cycles + partials / m_.copy_bytes : 0;
    if (sharers > 1) {
      const Count stages = sharers > kWidestReduction ? 2 : 1;
      const Count received = std::max(partials, std::min(sharers, kWidestReduction) * kVectorBytes);
      plan.exchange += received / m_.exchange_bytes;
      plan.reduce = stages * m_.launch_cycles + received / m_.reduction_bytes;
      plan.sync += stages * m_.sync_cycles;
      plan.scratch = std::max(plan.scratch, partials + received);
    }

    if (plan.expanded) {
      const Count windows = s.groups * (plan.swapped ? s.outputs : rows);
      const Count copied = windows * s.inputs / (plan.swapped ? plan.row_split : plan.output_split);
      plan.reduce += m_.launch_cycles + copied * m_.element_bytes / m_.copy_bytes;
    }

    if (const Count steps = plan.serial_inputs * plan.serial_outputs; steps > 1) {
      // Each step slices its operands out of the whole, and adds or writes its result back.
      const Count result = partials / m_.partial_bytes / sharers * m_.element_bytes;
      const double whole = double(p.groups) * p.inputs * p.outputs * taps * m_.element_bytes;
      plan.reduce += 2 * m_.launch_cycles + whole / (steps * m_.tiles) / m_.copy_bytes +
                     result * (plan.serial_inputs > 1 ? 3 : 1) / m_.copy_bytes;
      plan.sync += m_.sync_cycles;
      plan.scratch += result;
      for (double* cycles : {&plan.exchange, &plan.multiply, &plan.reduce, &plan.sync})
        *cycles *= steps;
    }
  }

  const Machine& m_;
  const Count limit_;
  std::optional<Plan> best_;
};

}  // namespace

double matrix_unit_cycles(const Machine& m, Count panels, Count rows, Count runs) {
  // Workers issue in fixed rotation, so one without a row still takes its turn.
  const Count slots = divide_up(rows, m.workers) * m.workers;
  return m.launch_cycles + panels * (m.panel_cycles + slots * m.row_cycles + runs * m.run_cycles);
}

Plan plan_product(const Machine& machine, const Product& p, Count limit) {
  // Giving each window a copy of its inputs makes a convolution a plain matrix product.
  const Count taps = p.kernel[0] * p.kernel[1];
  Count rows = p.batch * p.field[0] * p.field[1];
  Count inputs = p.inputs * (p.transposed ? 1 : taps);
  const Count outputs = p.outputs * (p.transposed ? taps : 1);
  if (p.of_weights) std::swap(rows, inputs);
  Search search(machine, limit);
  for (bool matrix_unit : {true, false}) {
    if (!matrix_unit && std::min({rows, inputs, outputs}) >= machine.panel_inputs) continue;
    Plan plan;
    plan.matrix_unit = matrix_unit;
    if (taps > 1 && !(p.of_weights && matrix_unit)) search.consider(p, plan);
    plan.expanded = taps > 1;
    search.consider({p.groups, rows, inputs, outputs, {1, 1}, {1, 1}, {1, 1}, false, false}, plan);
    plan.swapped = true;
    search.consider({p.groups, outputs, inputs, rows, {1, 1}, {1, 1}, {1, 1}, false, false}, plan);
  }
  return search.best();
}

}  // namespace tilegrad
