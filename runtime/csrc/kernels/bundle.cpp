// Runs a list of our own nodes as one, with the values between them in one planned block.

#include "kernel.h"

namespace tilegrad {
namespace {

class Prefixed final : public Attributes {
 public:
  Prefixed(const Attributes& all, std::string prefix) : all_(all), prefix_(std::move(prefix)) {}

  Index integer(const char* name) const override { return all_.integer(full(name).c_str()); }
  Shape integers(const char* name) const override { return all_.integers(full(name).c_str()); }
  float real(const char* name) const override { return all_.real(full(name).c_str()); }
  std::string text(const char* name) const override { return all_.text(full(name).c_str()); }

 private:
  std::string full(const char* name) const { return prefix_ + name; }

  const Attributes& all_;
  std::string prefix_;
};

struct Member {
  std::string name;
  Kernel kernel;
  Shape reads, writes;  // numbers of values
};

struct Value {
  Tensor tensor;
  Index size;
  Index output;  // or 0, the block
  Index offset;  // in the block
};

class MemberCall final : public Call {
 public:
  MemberCall(Call& whole, const Member& member, std::vector<Value>& values, float* block)
      : whole_(whole), member_(member), values_(values), block_(block) {}

  size_t input_count() const override { return member_.reads.size(); }

  const Tensor& input(size_t position) const override {
    require(position < input_count(), "an operand is missing");
    const size_t number = member_.reads[position], operands = whole_.input_count();
    return number < operands ? whole_.input(number) : values_.at(number - operands).tensor;
  }

  void parallel(Index count, const std::function<void(Index)>& task) const override {
    whole_.parallel(count, task);
  }

 private:
  void* allocate(size_t position, const Shape& shape) override {
    Value& value = values_.at(member_.writes.at(position) - whole_.input_count());
    require(product(shape) == value.size, "a result has another size than was planned");
    value.tensor.shape = shape;
    return value.tensor.data =
               value.output ? whole_.output<void>(value.output, shape) : block_ + value.offset;
  }

  Call& whole_;
  const Member& member_;
  std::vector<Value>& values_;
  float* block_;
};

Member member_of(const Attributes& attributes) {
  const std::string kind = attributes.text("operator");
  const auto& all = Operator::all();
  const auto found = std::find_if(all.begin(), all.end(), [&](auto* x) { return kind == x->name; });
  require(found != all.end(), "an operator is unknown");
  return {attributes.text("node"), (*found)->make(attributes), attributes.integers("reads"),
          attributes.integers("writes")};
}

// Values are numbered: the operands, then the members' results. Member i's attributes start "i.".
Kernel bundle(const Attributes& attributes) {
  std::vector<Member> members;
  for (Index i = 0; i < attributes.integer("members"); ++i) {
    members.push_back(member_of(Prefixed(attributes, std::to_string(i) + ".")));
  }
  const Shape types = attributes.integers("types"), sizes = attributes.integers("sizes");
  const Shape outputs = attributes.integers("outputs"), offsets = attributes.integers("offsets");
  const Shape block_shape{attributes.integer("block")};
  std::vector<Value> values(types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    Value& value = values[i];
    value.tensor.type = static_cast<Type>(types[i]);
    value.size = sizes.at(i), value.output = outputs.at(i), value.offset = offsets.at(i);
  }
  return [members, values, block_shape](Call& whole) mutable {
    float* block = whole.output<float>(0, block_shape);
    for (const Member& member : members) {
      MemberCall call(whole, member, values, block);
      try {
        member.kernel(call);
      } catch (const std::exception& error) {  // in the form that onnxruntime gives a subgraph's
        throw std::runtime_error(member.name + " Status Message: " + error.what());
      }
    }
  };
}

const Operator kOperator{"Bundle", {}, bundle};

}  // namespace
}  // namespace tilegrad
