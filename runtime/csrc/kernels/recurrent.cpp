// An LSTM or GRU over a whole sequence, and its gradient.
// Samples are independent, so each thread takes some through all of time, and none ever waits.

#include "functions.h"
#include "products.h"

namespace tilegrad {
namespace {

constexpr Index kSaved = 5;  // vectors of each step that the gradient needs

struct Sequence {
  Sequence(const Attributes& attributes)
      : gates(attributes.integer("gates")), reverse(attributes.integer("reverse")) {
    require(gates == 3 || gates == 4, "a cell has three gates or four");
  }

  void measure(const Tensor& hidden_states) {
    require(hidden_states.shape.size() == 3, "a sequence has three dimensions");
    time = hidden_states.shape[0], batch = hidden_states.shape[1];
  }

  bool is_lstm() const { return gates == 4; }
  Index at(Index turn) const { return reverse ? time - 1 - turn : turn; }

  // Shares out the samples, in two parts or else in parts that fill the product's tiles.
  template <typename Task>
  void in_parts(Call& call, const Task& task) const {
    const Index parts = std::clamp<Index>(batch / 24 * 2, batch >= 8 ? 2 : 1, 64);
    call.parallel(parts, [&](Index part) {
      [[maybe_unused]] const FlushDenormals flush;
      task(part * batch / parts, (part + 1) * batch / parts - part * batch / parts);
    });
  }

  Index gates, reverse, time = 0, batch = 0;
};

// Reads and writes the vectors at one place of several rows of `width`.
struct Lanes {
  Floats get(const float* rows, Index row = 0) const { return load(rows + row * width + at, left); }
  void put(float* rows, Index row, Floats x) const { store(rows + row * width + at, x, left); }

  Index width, at, left;
};

template <typename Visit>
void across(Index width, const Visit& visit) {
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) visit(Lanes{width, i, kLanes});
  if (i < width) visit(Lanes{width, i, width - i});
}

// Takes the inputs' share of the gates, the weight, the bias and the first states.
void recur(Call& call, Sequence s) {
  const Tensor input = call.input(0);
  s.measure(input);
  const Index width = input.shape[2] / s.gates, all = s.gates * width,
              step = round_up(all, kPanel) + kLanes;
  const float* driven = input.as<float>(s.time * s.batch * all);
  const Scratch packed(Packed::size(width, all));
  const Packed weight(packed.data(), {call.input(1).as<float>(all * width), 1, width}, width, all);
  const float* bias = call.input(2).as<float>(all);
  float *outputs = call.output<float>(0, {s.time, s.batch, width}), *states[2] = {};
  for (int i = 0; i <= s.is_lstm(); ++i) {
    states[i] = call.output<float>(1 + i, {s.batch, width});
    std::copy_n(call.input(3 + i).as<float>(s.batch * width), s.batch * width, states[i]);
  }
  float* saved = call.output<float>(2 + s.is_lstm(), {s.time, s.batch, kSaved * width});
  s.in_parts(call, [&](Index first, Index count) {
    const Scratch rows(count * step);
    float* fed = rows.data();
    for (Index turn = 0; turn < s.time; ++turn) {
      multiply({states[0] + first * width, width, 1}, weight, count, all, width, fed, step);
      for (Index n = first; n < first + count; ++n) {
        const Index row = s.at(turn) * s.batch + n;
        const float *ours = driven + row * all, *theirs = fed + (n - first) * step;
        float *hidden = states[0] + n * width, *kept = saved + row * kSaved * width;
        const auto gate = [=](Lanes l, Index i) {
          return l.get(ours, i) + l.get(theirs, i) + l.get(bias, i);
        };
        for (const Index i : {0, 1})
          across(width, [=](Lanes l) { l.put(kept, i, sigmoid(gate(l, i))); });
        if (s.is_lstm()) {
          float* cell = states[1] + n * width;
          across(width, [=](Lanes l) { l.put(kept, 2, hyperbolic_tangent(gate(l, 2))); });
          across(width, [=](Lanes l) { l.put(kept, 3, sigmoid(gate(l, 3))); });
          across(width, [=](Lanes l) {
            const Floats old = l.get(cell),
                         next = l.get(kept, 1) * old + l.get(kept, 0) * l.get(kept, 2);
            l.put(kept, 4, old), l.put(cell, 0, next),
                l.put(hidden, 0, l.get(kept, 3) * hyperbolic_tangent(next));
          });
        } else {
          across(width, [=](Lanes l) {
            const Floats recalled = l.get(theirs, 2) + l.get(bias, 2), old = l.get(hidden);
            const Floats candidate = hyperbolic_tangent(l.get(ours, 2) + l.get(kept, 0) * recalled);
            l.put(kept, 2, candidate), l.put(kept, 3, recalled), l.put(kept, 4, old);
            l.put(hidden, 0, candidate + l.get(kept, 1) * (old - candidate));
          });
        }
        std::copy_n(hidden, width, outputs + row * width);
      }
    }
  });
}

void lstm_step_back(Lanes l, const float* kept, const float* g, float* of_hidden, float* of_cell,
                    float* of_gates) {
  const Floats write = l.get(kept, 0), keep = l.get(kept, 1), candidate = l.get(kept, 2),
               read = l.get(kept, 3);
  const Floats old = l.get(kept, 4), shown = hyperbolic_tangent(keep * old + write * candidate);
  const Floats h = l.get(of_hidden) + l.get(g), c = l.get(of_cell) + h * read * (1 - shown * shown);
  l.put(of_gates, 0, c * candidate * write * (1 - write));
  l.put(of_gates, 1, c * old * keep * (1 - keep));
  l.put(of_gates, 2, c * write * (1 - candidate * candidate));
  l.put(of_gates, 3, h * shown * read * (1 - read));
  l.put(of_cell, 0, c * keep), l.put(of_hidden, 0, Floats{});
}

void gru_step_back(Lanes l, const float* kept, const float* g, float* of_hidden, float* of_driven,
                   float* of_fed) {
  const Floats reset = l.get(kept, 0), keep = l.get(kept, 1), candidate = l.get(kept, 2);
  const Floats h = l.get(of_hidden) + l.get(g),
               inner = h * (1 - keep) * (1 - candidate * candidate);
  for (float* to : {of_driven, of_fed}) {
    l.put(to, 0, inner * l.get(kept, 3) * reset * (1 - reset));
    l.put(to, 1, h * (l.get(kept, 4) - candidate) * keep * (1 - keep));
  }
  l.put(of_driven, 2, inner), l.put(of_fed, 2, inner * reset), l.put(of_hidden, 0, h * keep);
}

// Takes what `recur` saved, the weight, and the gradients of the outputs and the last states. Gives
// those of the inputs' share of the gates, for a GRU of the state's share, and of the first states.
void recur_backwards(Call& call, Sequence s) {
  const Tensor gradient = call.input(2);
  s.measure(gradient);
  const Index width = gradient.shape[2], all = s.gates * width, step = round_up(width, kPanel);
  const float* saved = call.input(0).as<float>(s.time * s.batch * kSaved * width);
  const Scratch packed(Packed::size(all, width));
  const Packed weight(packed.data(), {call.input(1).as<float>(all * width), width, 1}, all, width);
  const float *g = gradient.as<float>(s.time * s.batch * width),
              *of_last = call.input(3).as<float>(s.batch * width);
  float* of_driven = call.output<float>(0, {s.time, s.batch, all});
  float* of_fed = s.is_lstm() ? of_driven : call.output<float>(1, {s.time, s.batch, all});
  float* of_first = call.output<float>(s.is_lstm() ? 1 : 2, {s.batch, width});
  float* of_cell = s.is_lstm() ? call.output<float>(2, {s.batch, width}) : nullptr;
  if (of_cell) std::copy_n(call.input(4).as<float>(s.batch * width), s.batch * width, of_cell);
  s.in_parts(call, [&](Index first, Index count) {
    const Scratch rows(count * step);
    float* of_hidden = rows.data();
    std::fill_n(of_hidden, count * step, 0.0f);
    for (Index i = 0; i < count; ++i)
      std::copy_n(of_last + (first + i) * width, width, of_hidden + i * step);
    for (Index turn = s.time - 1; turn >= 0; --turn) {
      const Index start = s.at(turn) * s.batch + first;
      for (Index i = 0, row = start; i < count; ++i, ++row) {
        const float* kept = saved + row * kSaved * width;
        across(width, [&](Lanes l) {
          if (of_cell)
            return lstm_step_back(l, kept, g + row * width, of_hidden + i * step,
                                  of_cell + (first + i) * width, of_driven + row * all);
          gru_step_back(l, kept, g + row * width, of_hidden + i * step, of_driven + row * all,
                        of_fed + row * all);
        });
      }
      multiply({of_fed + start * all, all, 1}, weight, count, width, all, of_hidden, step,
               {of_hidden, step, 1});
    }
    for (Index i = 0; i < count; ++i)
      std::copy_n(of_hidden + i * step, width, of_first + (first + i) * width);
  });
}

template <void (*Compute)(Call&, Sequence)>
Kernel make(const Attributes& attributes) {
  return [sequence = Sequence(attributes)](Call& call) { Compute(call, sequence); };
}

const Operator kOperators[] = {
    {"Recurrence", make<recur>},
    {"RecurrenceGrad", make<recur_backwards>},
};

}  // namespace
}  // namespace tilegrad
