// Presents our kernels to onnxruntime as custom operators.

#include <deque>

#include "kernel.h"
#include "ort_api.h"

namespace tilegrad {
namespace {

ort::Table api;

void check(ort::Status* status) {
  if (status) ort::release_status(api, status);
  require(!status, "onnxruntime refused a request of the kernel");
}

template <typename Action>
ort::Status* guarded(const Action& action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return ort::create_status(api, ort::kInvalidArgument, error.what());
  }
}

class NodeAttributes final : public Attributes {
 public:
  explicit NodeAttributes(const ort::KernelInfo* info) : info_(info) {}

  Index integer(const char* name) const override {
    Index value;
    check(ort::integer_attribute(api, info_, name, &value));
    return value;
  }

  Shape integers(const char* name) const override {
    size_t count = 0;
    check(ort::integers_attribute(api, info_, name, nullptr, &count));
    Shape values(count);
    check(ort::integers_attribute(api, info_, name, values.data(), &count));
    return values;
  }

  float real(const char* name) const override {
    float value;
    check(ort::float_attribute(api, info_, name, &value));
    return value;
  }

  std::string text(const char* name) const override {
    size_t size = 0;  // with the final zero
    check(ort::string_attribute(api, info_, name, nullptr, &size));
    std::vector<char> letters(size);
    check(ort::string_attribute(api, info_, name, letters.data(), &size));
    return letters.data();
  }

 private:
  const ort::KernelInfo* info_;
};

// Our graphs have fixed shapes, which onnxruntime checks at their inputs. So a node asks for its
// operands' types and shapes once, which is most of what a small kernel would cost.
struct Node {
  Kernel kernel;
  std::vector<Tensor> operands;
};

class NodeCall final : public Call {
 public:
  NodeCall(ort::Context* context, std::vector<Tensor>& operands)
      : context_(context), operands_(operands) {
    size_t count;
    check(ort::input_count(api, context_, &count));
    for (size_t position = 0; position < count; ++position) {
      const ort::Value* value;
      check(ort::input(api, context_, position, &value));
      require(value, "an operand is missing");
      if (position == operands.size()) operands.push_back(described(value));
      check(ort::data(api, value, &operands[position].data));
    }
  }

  size_t input_count() const override { return operands_.size(); }

  const Tensor& input(size_t position) const override {
    require(position < operands_.size(), "an operand is missing");
    return operands_[position];
  }

  void parallel(Index count, const std::function<void(Index)>& task) const override {
    using Task = std::function<void(Index)>;
    if (count == 1) task(0);
    if (count <= 1) return;
    const auto run = [](void* shared, size_t i) { (*static_cast<Task*>(shared))(i); };
    check(ort::parallel_for(api, context_, run, count, 0, const_cast<Task*>(&task)));
  }

 private:
  static Tensor described(const ort::Value* value) {
    ort::TypeAndShape* info;
    size_t rank;
    int type;
    check(ort::type_and_shape(api, value, &info));
    check(ort::element_type(api, info, &type));
    check(ort::rank(api, info, &rank));
    Shape shape(rank);
    check(ort::dimensions(api, info, shape.data(), rank));
    ort::release_type_and_shape(api, info);
    return {nullptr, static_cast<Type>(type), std::move(shape)};
  }

  void* allocate(size_t position, const Shape& shape) override {
    ort::Value* value;
    void* data;
    check(ort::output(api, context_, position, shape.data(), shape.size(), &value));
    check(ort::data(api, value, &data));
    return data;
  }

  ort::Context* context_;
  const std::vector<Tensor>& operands_;
};

// Each operator declares one variadic input of any types; kernels check their own operands.
struct Adapter : ort::CustomOp {
  using Self = const ort::CustomOp*;

  static const Operator& of(Self self) { return *static_cast<const Adapter*>(self)->wrapped; }

  explicit Adapter(const Operator* op) : ort::CustomOp{}, wrapped(op) {
    version = ort::kVersion;
    name = [](Self self) { return of(self).name; };
    provider = [](Self) { return "CPUExecutionProvider"; };
    input_count = [](Self) { return size_t{1}; };
    input_characteristic = [](Self, size_t) { return ort::kVariadic; };
    input_type = input_memory = [](Self, size_t) { return 0; };
    output_count = [](Self self) { return std::max<size_t>(of(self).outputs.size(), 1); };
    output_characteristic = [](Self self, size_t) {
      return of(self).outputs.empty() ? ort::kVariadic : 0;
    };
    output_type = [](Self self, size_t i) {
      return of(self).outputs.empty() ? 0 : static_cast<int>(of(self).outputs[i]);
    };
    least_variadic_inputs = least_variadic_outputs = [](Self) { return 1; };
    inputs_are_homogeneous = outputs_are_homogeneous = [](Self) { return 0; };
    create = [](Self self, ort::Table, const ort::KernelInfo* info, void** kernel) {
      return guarded([&] { *kernel = new Node{of(self).make(NodeAttributes(info)), {}}; });
    };
    compute = [](void* kernel, ort::Context* context) {
      return guarded([&] {
        Node& node = *static_cast<Node*>(kernel);
        NodeCall call(context, node.operands);
        node.kernel(call);
      });
    };
    destroy = [](void* kernel) { delete static_cast<Node*>(kernel); };
  }

  const Operator* wrapped;
};

ort::Domain* make_domain() {
  static std::deque<Adapter> adapters;
  ort::Domain* domain;
  check(ort::create_domain(api, "tilegrad", &domain));
  for (const Operator* op : Operator::all()) {
    check(ort::add_to_domain(api, domain, &adapters.emplace_back(op)));
  }
  return domain;
}

}  // namespace
}  // namespace tilegrad

extern "C" __attribute__((visibility("default"))) ort::Status* RegisterCustomOps(
    ort::SessionOptions* options, const ort::ApiBase* base) {
  using namespace tilegrad;
  api = base->api(ort::kVersion);
  return guarded([&] {
    static ort::Domain* const domain = make_domain();
    check(ort::add_domain(api, options, domain));
  });
}
