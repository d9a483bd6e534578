// The kernels that write to state in place. Each takes a Barrier's token first and gives one of
// its own, because onnxruntime keeps no order but that of data.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "functions.h"

namespace tilegrad {
namespace {

void give_token(Call& call) { *call.output<float>(0, {}) = 0; }

// A table's gradient as the rows that were looked up. It is never stored whole.
class Rows {
 public:
  Rows() = default;
  Rows(const Tensor& table, const Tensor& gradient, const Tensor& index) {
    require(!table.shape.empty(), "the table has no rows");
    const Index count = index.size(), height = table.shape[0], *rows = index.as<Index>(count);
    width_ = product(table.shape, 1), terms_ = gradient.as<float>(count * width_);
    for (Index i = 0; i < count; ++i) order_.emplace_back(rows[i] + (rows[i] < 0) * height, i);
    std::sort(order_.begin(), order_.end());
  }

  // Adds in the order of the lookups, as GatherGrad does.
  void write(Index begin, Index end, float* to) const {
    std::fill(to, to + (end - begin), 0.f);
    auto next = std::lower_bound(order_.begin(), order_.end(), Place(begin / width_, 0));
    for (; next != order_.end() && next->first <= (end - 1) / width_; ++next) {
      const Index start = next->first * width_, stop = std::min(end, start + width_);
      const float* term = terms_ + next->second * width_;
      for (Index i = std::max(begin, start); i < stop; ++i) to[i - begin] += term[i - start];
    }
  }

 private:
  using Place = std::pair<Index, Index>;  // a row of the table, and one of the gradient

  std::vector<Place> order_;
  const float* terms_ = nullptr;
  Index width_ = 1;
};

// The operands that every update has: token, weight, gradient, the gradient's factor, step count,
// hyper-parameters (the learning rate and the weight decay first), and then the moments. If
// integers follow, the gradient has a row for each, and they are indices that a lookup has checked.
struct Update {
  Update(Call& node, size_t hyperparameters, bool scales_in_place)
      : call(node), size(call.input(1).size()), factor(*call.input(3).as<float>(1)) {
    weight = call.input(1).as<float>(size);
    const Tensor &given = call.input(2), &last = call.input(call.input_count() - 1);
    const bool has_rows = last.type == Type::kInt64;
    if (has_rows) {
      rows = Rows(call.input(1), given, last);
    } else if (given.type == Type::kBFloat16) {
      narrow_gradient = given.as<BFloat16>(size);
    } else {
      gradient = given.as<float>(size);
    }
    require(gradient || !scales_in_place, "only a whole float32 gradient is scaled in place");
    is_in_place = gradient && (scales_in_place || factor == 1);
    float& count = *call.input(4).as<float>(1);
    for (size_t i = 0; i < hyperparameters; ++i) settings.at(i) = *call.input(5 + i).as<double>(1);
    moment_count = call.input_count() - 5 - hyperparameters - has_rows;
    for (size_t i = 0; i < moment_count; ++i) {
      moments.at(i) = call.input(5 + hyperparameters + i).as<float>(size);
    }
    give_token(call);
    step = count += 1;
  }

  // Calls `element(i, weight, decayed gradient)`, and stores the weight that it returns.
  template <typename Element>
  void each(float decay, Element element) const {
    call.in_ranges(size, 1, [&](Index begin, Index end) {
      [[maybe_unused]] const FlushDenormals flush;
      const Scratch part(is_in_place ? 0 : end - begin);
      float* g = is_in_place ? gradient + begin : part.data();
      if (narrow_gradient) convert(narrow_gradient + begin, end - begin, g);
      if (!narrow_gradient && !gradient) rows.write(begin, end, g);
      if (factor != 1) scale(gradient ? gradient + begin : g, end - begin, factor, g);
      sweep(weight, g, decay, element, begin, end);
    });
  }

  static void scale(const float* from, Index count, float factor, float* to) {
    fill_row(to, count, [=](Index i, Index left) { return load(from + i, left) * factor; });
  }

  // By value, so that the compiler sees that no store changes a coefficient.
  template <typename Element>
  static void sweep(float* w, const float* g, float decay, Element element, Index i, Index end) {
#pragma GCC ivdep
    for (; i < end; ++i, ++g) w[i] = element(i, w[i], decay == 0 ? *g : *g + decay * w[i]);
  }

  Call& call;
  Index size;
  float factor, *weight, *gradient = nullptr;
  bool is_in_place;  // whether the gradient is read where it lies
  const BFloat16* narrow_gradient = nullptr;
  Rows rows;
  double step;
  std::array<double, 5> settings;
  std::array<float*, 3> moments;
  size_t moment_count;
};

// Turns a run-time flag into a type, which keeps branches out of the loop.
template <typename Body>
void with_flag(bool flag, const Body& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

Kernel sgd(const Attributes& attributes) {
  return [nesterov = attributes.integer("nesterov"),
          scales_in_place = attributes.integer("scales_in_place")](Call& call) {
    const Update update(call, 4, scales_in_place);
    const float rate = update.settings[0], decay = update.settings[1];
    if (update.moment_count == 0) {
      return update.each(decay, [=](Index, float w, float g) { return w - rate * g; });
    }
    const float momentum = update.settings[2], gain = update.step > 1 ? 1 - update.settings[3] : 1;
    float* velocity = update.moments[0];
    with_flag(nesterov, [&](auto look_ahead) {
      update.each(decay, [=](Index i, float w, float g) {
        const float v = velocity[i] = momentum * velocity[i] + gain * g;
        return w - rate * (look_ahead ? g + momentum * v : v);
      });
    });
  };
}

Kernel adam(const Attributes& attributes) {
  return [decoupled = attributes.integer("decoupled"),
          scales_in_place = attributes.integer("scales_in_place")](Call& call) {
    const Update update(call, 5, scales_in_place);
    require(update.moment_count >= 2, "a moment is missing");
    const double rate = update.settings[0], decay = update.settings[1];
    const double beta1 = update.settings[2], beta2 = update.settings[3];
    const float shrink = decoupled ? 1 - rate * decay : 1, epsilon = update.settings[4];
    const float keep1 = beta1, take1 = 1 - beta1, keep2 = beta2, take2 = 1 - beta2;
    const float size = rate / (1 - std::pow(beta1, update.step));
    const float correction = 1 / std::sqrt(1 - std::pow(beta2, update.step));
    float *mean = update.moments[0], *square = update.moments[1],
          *peak = update.moments[update.moment_count - 1];
    with_flag(update.moment_count > 2, [&](auto amsgrad) {
      update.each(decoupled ? 0 : decay, [=](Index i, float w, float g) {
        const float m = mean[i] = keep1 * mean[i] + take1 * g;
        float v = square[i] = keep2 * square[i] + take2 * (g * g);
        if (amsgrad) v = peak[i] = peak[i] > v ? peak[i] : v;
        return w * shrink - size * m / (std::sqrt(v) * correction + epsilon);
      });
    });
  };
}

Kernel rms_prop(const Attributes& attributes) {
  return [centered = size_t{attributes.integer("centered") != 0},
          scales_in_place = attributes.integer("scales_in_place")](Call& call) {
    const Update update(call, 5, scales_in_place);
    require(update.moment_count > centered, "a moment is missing");
    const float rate = update.settings[0], keep = update.settings[2], take = 1 - update.settings[2];
    const float epsilon = update.settings[3], momentum = update.settings[4];
    float *square = update.moments[0], *mean = update.moments[centered];
    float* velocity = update.moments[update.moment_count - 1];
    with_flag(centered, [&](auto has_mean) {
      with_flag(update.moment_count > 1 + centered, [&](auto has_velocity) {
        update.each(update.settings[1], [=](Index i, float w, float g) {
          float variance = square[i] = keep * square[i] + take * (g * g);
          if (has_mean) {
            const float m = mean[i] = keep * mean[i] + take * g;
            variance -= m * m;
          }
          float move = g / (std::sqrt(variance) + epsilon);
          if (has_velocity) move = velocity[i] = momentum * velocity[i] + move;
          return w - rate * move;
        });
      });
    });
  };
}

// Takes a token, the state and its new value, whose elements have `width` bytes.
Kernel assign(const Attributes& attributes) {
  return [width = attributes.integer("width")](Call& call) {
    const Tensor state = call.input(1), value = call.input(2);
    require(state.type == value.type && state.shape == value.shape, "the new state misfits");
    give_token(call);
    if (state.size()) std::memmove(state.data, value.data, state.size() * width);
  };
}

Kernel zeros(const Attributes& attributes) {
  Shape shape = attributes.integers("shape");
  require(!shape.empty(), "the shape is missing");
  shape.erase(shape.begin());  // a list cannot be empty, so it starts with a filler
  return [=, width = attributes.integer("width")](Call& call) {
    char* y = call.output<char>(0, shape);
    call.in_ranges(product(shape), 1, [=](Index at, Index end) {
      std::memset(y + at * width, 0, (end - at) * width);
    });
  };
}

// Takes such zeros, the number of a row or -1 for none, and its value.
Kernel store_row(const Attributes& attributes) {
  return [width = attributes.integer("width")](Call& call) {
    const Tensor &rows = call.input(0), &row = call.input(2);
    const Index place = *call.input(1).as<Index>(1), bytes = row.size() * width;
    require(rows.type == row.type && (place + 1) * row.size() <= rows.size(), "the row misfits");
    give_token(call);
    if (place >= 0) std::memcpy(static_cast<char*>(rows.data) + place * bytes, row.data, bytes);
  };
}

// Takes a token, a total that started as such zeros, and a term.
void add_in_place(Call& call) {
  const Index size = call.input(1).size();
  float *total = call.input(1).as<float>(size), *term = call.input(2).as<float>(size);
  give_token(call);
  call.in_ranges(size, 1, [=](Index i, Index end) {
    for (; i < end; ++i) total[i] += term[i];
  });
}

const Operator kOperators[] = {
    {"Zeros", zeros},
    {"StoreRow", store_row},
    {"AddInPlace", [](const Attributes&) { return Kernel(add_in_place); }},
    {"Barrier", [](const Attributes&) { return Kernel(give_token); }},
    {"Assign", assign},
    {"SgdUpdateInPlace", sgd},
    {"AdamUpdateInPlace", adam},
    {"RmsPropUpdateInPlace", rms_prop},
};

}  // namespace
}  // namespace tilegrad
