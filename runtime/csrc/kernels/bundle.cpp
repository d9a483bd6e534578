// Runs a list of our own nodes as one, with the values between them in one planned block.
// Whenever the unknown sizes change, it makes the plan and the kernels that depend on them again.

#include <cstring>
#include <utility>

#include "formulas.h"
#include "spans.h"

namespace tilegrad {
namespace {

struct Setting {
  std::string name;
  Formulas formulas;
};

class Evaluated final : public Attributes {
 public:
  Evaluated(const std::vector<Setting>& settings, const Shape& unknowns)
      : settings_(settings), unknowns_(unknowns) {}

  bool has(const char* name) const { return find(name) != settings_.end(); }

  Shape integers(const char* name) const override {
    require(has(name), "an attribute is missing");
    Shape values;
    evaluate(find(name)->formulas, unknowns_, values);
    return values;
  }

  Index integer(const char* name) const override { return integers(name).at(0); }

  float real(const char* name) const override {
    const int32_t bits = integer(name);
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

 private:
  std::vector<Setting>::const_iterator find(const char* name) const {
    const auto is_it = [=](const Setting& setting) { return setting.name == name; };
    return std::find_if(settings_.begin(), settings_.end(), is_it);
  }

  const std::vector<Setting>& settings_;
  const Shape& unknowns_;
};

// The fields up to the blank line are read from the text, in their order. So are a Member's.
struct Value {
  explicit Value(WordReader& words)
      : tensor{nullptr, static_cast<Type>(words.number()), {}},
        width(words.number()),
        output(words.number()),
        dims(words.formulas()) {}

  Tensor tensor;
  Index width;   // of an element
  Index output;  // or -1, if it lies in the block
  Formulas dims;

  Index size = 0;
  uintptr_t offset = 0, bytes = 0;  // in the block
};

struct Member {
  explicit Member(WordReader& words)
      : op(&Operator::named(words.word())),
        name(words.word()),
        reads(words.numbers()),
        writes(words.numbers()),
        frees(words.numbers()),
        settings(words.list([&] { return Setting{std::string(words.word()), words.formulas()}; })) {
    for (const Setting& setting : settings) {
      for (const Formula& formula : setting.formulas) is_fixed &= formula.is_fixed();
    }
  }

  const Operator* op;
  std::string name;
  Shape reads;          // numbered from the bundle's operands on, and then its values
  Shape writes, frees;  // numbered among the values
  std::vector<Setting> settings;

  bool is_fixed = true, is_idle = false;
  Kernel kernel;
  mutable std::vector<std::pair<Index, Tensor>> views;  // of the operands at these positions
};

// The attribute lists a position, a rank and the sizes for each operand that is read reshaped.
void find_views(Member& member, const Evaluated& attributes) {
  const Shape words = attributes.has("views") ? attributes.integers("views") : Shape();
  member.views.clear();
  for (auto at = words.begin(); at != words.end(); at += 2 + at[1]) {
    const Index left = words.end() - at;
    require(left >= 2 && all_below(&at[1], 1, left - 1), "a view is cut short");
    member.views.push_back({at[0], {nullptr, {}, Shape(at + 2, at + 2 + at[1])}});
  }
}

class MemberCall final : public Call {
 public:
  MemberCall(Call& whole, const Member& member, std::vector<Value>& values, char* block)
      : whole_(whole), member_(member), values_(values), block_(block) {}

  size_t input_count() const override { return member_.reads.size(); }

  const Tensor& input(size_t position) const override {
    require(position < input_count(), "an operand is missing");
    const size_t number = member_.reads[position], operands = whole_.input_count();
    const Tensor& stored =
        number < operands ? whole_.input(number) : values_.at(number - operands).tensor;
    for (auto& [place, view] : member_.views) {
      if (place != static_cast<Index>(position)) continue;
      require(view.size() == stored.size(), "a value does not fit its new shape");
      return view.data = stored.data, view.type = stored.type, view;
    }
    return stored;
  }

  Index threads() const override { return whole_.threads(); }

  void parallel(Index count, const std::function<void(Index)>& task) const override {
    whole_.parallel(count, task);
  }

  void* place(Value& value) {
    return value.tensor.data = value.output < 0
                                   ? block_ + value.offset
                                   : whole_.output<void>(value.output, value.tensor.shape);
  }

 private:
  void* allocate(size_t position, const Shape& shape) override {
    Value& value = values_.at(member_.writes.at(position));
    require(product(shape) == value.size, "a result has another size than was planned");
    return place(value);
  }

  Call& whole_;
  const Member& member_;
  std::vector<Value>& values_;
  char* block_;
};

// The text lists the operands that are unknown sizes, the members' results, and the members.
class Bundle {
 public:
  explicit Bundle(WordReader words)
      : sizes_(words.numbers()),
        values_(words.list([&] { return Value(words); })),
        members_(words.list([&] { return Member(words); })),
        unknowns_(sizes_.size()) {}

  void operator()(Call& whole) {
    for (size_t i = 0; i < sizes_.size(); ++i) {
      const Index size = *whole.input(sizes_[i]).as<Index>(1);
      is_ready_ &= std::exchange(unknowns_[i], size) == size;
    }
    if (!is_ready_) measure(), plan(), make_kernels(), is_ready_ = true;
    const Scratch block(bytes_ / sizeof(float));
    for (const Member& member : members_) {
      MemberCall call(whole, member, values_, reinterpret_cast<char*>(block.data()));
      try {
        if (!member.is_idle) {
          member.kernel(call);
        } else {
          for (const Index y : member.writes) call.place(values_[y]);
        }
      } catch (const std::exception& error) {  // in the form that onnxruntime gives a subgraph's
        throw std::runtime_error(member.name + " Status Message: " + error.what());
      }
    }
  }

 private:
  static constexpr uintptr_t kLarge = 1 << 18, kMostBytes = uintptr_t{1} << 60;

  void measure() {
    for (Value& value : values_) {
      evaluate(value.dims, unknowns_, value.tensor.shape);
      value.size = 1;
      for (const Index dim : value.tensor.shape) {
        require(dim >= 0, "a size is negative");
        value.size = Formula::times(value.size, dim);
      }
      const uintptr_t bytes = Formula::times(value.size, value.width);
      if (bytes > kMostBytes) throw std::bad_alloc();
      value.bytes = value.output < 0 ? round_up(bytes, kLine) : 0;
    }
  }

  // Small values lie before the large ones, not to split their gaps.
  void plan() {
    bytes_ = 0;
    for (const bool is_large : {false, true}) {
      const auto is_meant = [=](const Value& x) {
        return x.bytes && is_large == (x.bytes > kLarge);
      };
      FreeSpans spans{{{bytes_, kMostBytes}}};
      for (const Member& member : members_) {
        const Value* spent = overwritten_by(member);
        for (const Index number : member.writes) {
          if (Value& y = values_.at(number);
              is_meant(y) && spent && number == member.writes.back()) {
            y.offset = spent->offset;
          } else if (is_meant(y)) {
            const auto start = spans.take(y.bytes);
            if (!start) throw std::bad_alloc();
            y.offset = *start, bytes_ = std::max(bytes_, *start + y.bytes);
          }
        }
        for (const Index number : member.frees) {
          if (const Value& x = values_.at(number); is_meant(x) && &x != spent) {
            spans.add({x.offset, x.offset + x.bytes});
          }
        }
      }
    }
  }

  // If the member `overwrites`, its last result takes the place of a like operand that ends there.
  const Value* overwritten_by(const Member& member) const {
    if (!Evaluated(member.settings, unknowns_).has("overwrites") || member.writes.empty())
      return nullptr;
    const Value& y = values_.at(member.writes.back());
    for (const Index number : member.frees) {
      const Value& x = values_.at(number);
      const bool is_alike =
          x.tensor.type == y.tensor.type && x.size == y.size && x.bytes == y.bytes;
      if (is_alike && number < member.writes.front()) return &x;
    }
    return nullptr;
  }

  // A kernel is not asked for results that are all empty.
  void make_kernels() {
    for (Member& member : members_) {
      const auto is_empty = [&](Index y) { return values_[y].size == 0; };
      member.is_idle = std::all_of(member.writes.begin(), member.writes.end(), is_empty);
      if (member.is_idle || (member.is_fixed && member.kernel)) continue;
      const Evaluated attributes(member.settings, unknowns_);
      find_views(member, attributes), member.kernel = member.op->make(attributes);
    }
  }

  Shape sizes_;
  std::vector<Value> values_;
  std::vector<Member> members_;
  Shape unknowns_;
  uintptr_t bytes_ = 0;
  bool is_ready_ = false;
};

const NodeOperator kOperator{
    "Bundle", [](const std::string& text) -> Kernel { return Bundle(WordReader(text)); }};

}  // namespace
}  // namespace tilegrad
