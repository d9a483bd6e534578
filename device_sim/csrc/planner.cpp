#include "planner.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace tilegrad {
namespace {

constexpr Count kVectorBytes = 8;
constexpr Count kWidestReduction = 32;  // partial sums from more tiles are added in two stages
constexpr Count kLeastFragment = 128;   // bytes; a tensor is not spread more thinly than this
constexpr Count kGrain = 16;            // channels; other counts are padded to a multiple
constexpr double kSharpness = 30;       // a plan that is 2% slower counts half towards the scratch
constexpr double kNearly = 1.1;         // times the best cycles: as far as a compiler may misjudge
constexpr double kHopeless = 1.3;       // times the best cycles, beyond which a plan counts nothing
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

// What a way of looking at a product costs besides its arithmetic.
struct Form {
  Count ragged = 0;  // the axes that do not fill whole grains
  Count reuse = 1;   // the rows of an expanded kernel gradient that read the same activations
};

class Search {
 public:
  Search(const Machine& machine, Count limit) : m_(machine), limit_(limit) {}

  // A loop only adds cycles, so longer ones are tried until the best plan stops improving.
  void consider(const Product& p, Plan plan, Form form) {
    form_ = form;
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

  Plan best() const {
    Plan plan = *best_;
    double total = 0, scratch = 0, result = 0;
    for (const Plan& other : likely_) {
      const double weight = std::pow(plan.cycles() / other.cycles(), kSharpness);
      total += weight, scratch += weight * other.scratch, result += weight * other.result;
      if (other.cycles() <= kNearly * plan.cycles()) plan.most = std::max(plan.most, other.scratch);
    }
    if (total) plan.scratch = scratch / total, plan.result = result / total;
    plan.most = std::max(plan.most, plan.scratch);
    return plan;
  }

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
                        std::optional<Plan>& found) {
    const Count in_grain = plan.matrix_unit ? m_.panel_inputs : 1;
    const Count out_grain = plan.matrix_unit ? m_.panel_outputs : 1;
    const Count ins = divide_up(divide_up(p.inputs, plan.serial_inputs), in_grain);
    const Count outs = divide_up(divide_up(p.outputs, plan.serial_outputs), out_grain);
    bool improved = false;
    for (Count g : useful_splits(p.groups, m_.tiles))
      for (Count k : useful_splits(p.kernel[0], m_.tiles / g))
        for (Count i : useful_splits(ins, m_.tiles / (g * k)))
          for (Count o : useful_splits(outs, m_.tiles / (g * k * i))) {
            // A resident tensor has no copies, and a resident result no partial sums.
            const bool keeps_weights = p.resident == Resident::weights;
            if (p.resident == Resident::result ? i > 1 : keeps_weights && plan.swapped && o > 1)
              continue;
            const Patch& patch =
                patches[keeps_weights && !plan.swapped ? 1 : m_.tiles / (g * k * i * o)];
            plan.group_split = g, plan.row_split = patch.tiles;
            plan.input_split = k * i, plan.output_split = o;
            cost(p,
                 {patch, divide_up(p.groups, g), divide_up(ins, i) * in_grain,
                  divide_up(outs, o) * out_grain, divide_up(p.kernel[0], k)},
                 plan);
            improved |= keep(found, plan);
            if (plan.scratch <= limit_ && plan.cycles() < kHopeless * fastest_) {
              likely_.push_back(plan);
              fastest_ = std::min(fastest_, plan.cycles());
            }
          }
    return improved;
  }

  double receiving(double bytes, Count senders) const {
    const double fragments = std::min<double>(senders, bytes / kLeastFragment);
    return bytes / m_.exchange_bytes + fragments * m_.fragment_cycles;
  }

  void cost(const Product& p, const Share& s, Plan& plan) const {
    const Count rows = s.patch.rows(), taps = s.kernel_height * p.kernel[1];
    const Count written = rows * (p.transposed ? p.stride[0] * p.stride[1] : 1);
    const Count weights = s.groups * taps * s.inputs * s.outputs;
    const Count results = s.groups * written * s.outputs;
    const Count activations = s.groups * s.inputs * s.patch.reads(p, s.kernel_height);
    const Count partials = (p.of_weights ? weights : results) * m_.partial_bytes;
    const Count sharers = p.of_weights ? plan.row_split : plan.input_split;
    const Count result = partials / m_.partial_bytes / sharers * m_.element_bytes;
    // With swapped operands, the left one holds the weights and the right one the windows.
    double left = activations * m_.element_bytes;
    double right = (p.of_weights ? results : weights) * m_.element_bytes;
    const double windows = (plan.swapped ? right : left) /= form_.reuse;
    const double step = m_.launch_cycles + m_.sync_cycles;
    if (p.resident == Resident::weights) (plan.swapped ? left : right) = 0;

    plan.exchange = receiving(left, plan.output_split) + receiving(right, plan.row_split);
    // Neighbours that differ in their outputs alone read the same rows, over the bus they share.
    if (taps == 1 && !plan.expanded && sharers == 1 && plan.output_split % m_.bus_tiles == 0)
      plan.exchange -= (left - left / m_.bus_tiles) / m_.exchange_bytes;
    plan.sync = m_.sync_cycles;
    plan.scratch = left + right + partials;
    plan.result = result;
    const Count runs = taps > 1 ? s.patch.images * s.patch.windows[0] : 0;
    if (plan.matrix_unit) {
      const Count panels = s.inputs / m_.panel_inputs * (s.outputs / m_.panel_outputs);
      plan.multiply = matrix_unit_cycles(m_, s.groups * taps * panels, rows, runs);
    } else {
      // The plain kernels cannot skip the gaps that a stride leaves, and add to zeroed sums.
      plan.multiply =
          m_.launch_cycles + step + weights * (written / m_.vector_macs + m_.run_cycles);
    }

    // The operands are put together on the tile, with their borders. A ragged axis is padded, and
    // the sums must then be moved out of the padding.
    plan.reduce = step + (taps > 1 ? left / m_.copy_bytes : 0) +
                  form_.ragged * (step + partials / m_.exchange_bytes);
    if (plan.expanded) {
      plan.reduce += m_.launch_cycles + windows / m_.copy_bytes;
      plan.scratch += windows / (plan.swapped ? plan.row_split : plan.output_split);
    }

    if (sharers > 1) {
      const Count stages = sharers > kWidestReduction ? 2 : 1;
      const Count senders = std::min(sharers, kWidestReduction);
      const Count received = std::max(partials, senders * kVectorBytes);
      plan.exchange += received / m_.exchange_bytes + senders * m_.fragment_cycles;
      plan.reduce += stages * m_.launch_cycles + received / m_.reduction_bytes;
      plan.sync += stages * m_.sync_cycles;
      plan.scratch = std::max(plan.scratch, partials + received);
    } else if (m_.partial_bytes != m_.element_bytes) {
      plan.reduce += m_.launch_cycles + partials / m_.copy_bytes;
      plan.scratch = std::max(plan.scratch, partials + result);
    }

    if (plan.matrix_unit && partials > m_.interleaved_bytes)  // then no tile is large enough
      plan.scratch = std::max(plan.scratch, limit_ + partials - m_.interleaved_bytes);

    if (const Count steps = plan.serial_inputs * plan.serial_outputs; steps > 1) {
      // Each step slices its operands out of the whole, and adds or writes its result back.
      const double whole = double(p.groups) * p.inputs * p.outputs * taps * m_.element_bytes;
      plan.reduce += 2 * m_.launch_cycles + whole / (steps * m_.tiles) / m_.copy_bytes +
                     result * (plan.serial_inputs > 1 ? 3 : 1) / m_.copy_bytes;
      plan.sync += m_.sync_cycles;
      plan.result = 0;
      for (double* cycles : {&plan.exchange, &plan.multiply, &plan.reduce, &plan.sync})
        *cycles *= steps;
    }
  }

  const Machine& m_;
  const Count limit_;
  Form form_;
  std::optional<Plan> best_;
  std::vector<Plan> likely_;
  double fastest_ = INFINITY;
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
  Count rows = p.batch * p.field[0] * p.field[1], inputs = p.inputs, outputs = p.outputs;
  for (int axis : {0, 1}) {
    if (!p.transposed) {
      inputs *= p.kernel[axis];
    } else if (p.field[axis] == 1) {  // a lone window overlaps no other
      outputs *= p.kernel[axis];
    } else {
      inputs *= divide_up(p.kernel[axis], p.stride[axis]);
      rows *= p.stride[axis];
    }
  }
  if (!p.groups || !rows || !inputs || !outputs) {
    Plan idle;
    idle.row_split = machine.tiles;  // which hold the zeros of an empty sum
    return idle;
  }
  if (p.of_weights) std::swap(rows, inputs);
  const auto is_ragged = [](Count size) { return size > kGrain && size % kGrain; };
  const Count ragged = is_ragged(p.inputs) + is_ragged(p.outputs) +
                       (p.resident == Resident::result && is_ragged(p.batch));
  const Form flat{ragged, p.of_weights ? divide_up(p.kernel[0], p.stride[0]) : 1};
  const auto matrices = [&](Count left, Count right) {
    return Product{p.groups, left, inputs, right, {1, 1}, {1, 1}, {1, 1}, false, false, p.resident};
  };
  Search search(machine, limit);
  for (bool matrix_unit : {true, false}) {
    if (!matrix_unit && std::min({rows, inputs, outputs}) >= machine.panel_inputs) continue;
    Plan plan;
    plan.matrix_unit = matrix_unit;
    if (taps > 1 && !(p.of_weights && matrix_unit)) search.consider(p, plan, {ragged, 1});
    plan.expanded = taps > 1;
    search.consider(matrices(rows, outputs), plan, flat);
    plan.swapped = true;
    search.consider(matrices(outputs, rows), plan, flat);
  }
  return search.best();
}

}  // namespace tilegrad
