// Presents our kernels to onnxruntime as custom operators, and our arena as its allocator.

#include <atomic>
#include <chrono>
#include <deque>
#include <exception>

#include "exported.h"
#include "ort_api.h"
#include "repeating.h"

namespace tilegrad {
namespace {

ort::Table api;
thread_local std::chrono::duration<double> time_in_parallel;

void check(ort::Status* status) {
  if (!status) return;
  const std::string message = ort::error_message(api, status);
  ort::release_status(api, status);
  throw std::runtime_error(message);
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

std::string text_of(const ort::KernelInfo* info) {
  size_t size = 0;  // with the final zero
  check(ort::string_attribute(api, info, "text", nullptr, &size));
  std::vector<char> letters(size);
  check(ort::string_attribute(api, info, "text", letters.data(), &size));
  return letters.data();
}

// Asking for an operand's type and shape is most of what a small kernel would cost. So a node may
// say how many of its first operands onnxruntime holds to one shape, and asks about those once.
struct Node : LatestCall {
  Node(const NodeOperator& op, const ort::KernelInfo* info) : LatestCall(op.make(text_of(info))) {
    for (auto [name, value] :
         {std::pair{"fixed_operands", &fixed_operands}, {"threads", &threads}, {"key", &key}}) {
      ort::Status* absent = ort::integer_attribute(api, info, name, value);
      if (absent) ort::release_status(api, absent);
    }
    if (key) offer_as(key);
  }

  Index fixed_operands = 0, threads = 1, key = 0;
};

// No exception may leave one of the pool's threads, so the first waits here.
struct Tasks {
  static void run(void* shared, size_t i) {
    Tasks& tasks = *static_cast<Tasks*>(shared);
    try {
      tasks.task(i);
    } catch (...) {
      if (!tasks.has_failed.exchange(true)) tasks.failure = std::current_exception();
    }
  }

  const std::function<void(Index)>& task;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure = nullptr;
};

class NodeCall final : public Call {
 public:
  NodeCall(ort::Context* context, Node& node)
      : context_(context),
        operands_(node.operands),
        results_(node.results),
        threads_(node.threads) {
    size_t count;
    check(ort::input_count(api, context_, &count));
    for (size_t position = 0; position < count; ++position) {
      const ort::Value* value;
      check(ort::input(api, context_, position, &value));
      require(value, "an operand is missing");
      if (position == node.operands.size()) {
        node.operands.push_back(described(value, {}));
      } else if (static_cast<Index>(position) >= node.fixed_operands) {
        node.operands[position] = described(value, std::move(node.operands[position].shape));
      }
      check(ort::data(api, value, &node.operands[position].data));
    }
  }

  size_t input_count() const override { return operands_.size(); }

  const Tensor& input(size_t position) const override {
    require(position < operands_.size(), "an operand is missing");
    return operands_[position];
  }

  Index threads() const override { return threads_; }

  void parallel(Index count, const std::function<void(Index)>& task) const override {
    if (count == 1) task(0);
    if (count <= 1) return;
    Tasks tasks{task};
    const auto start = std::chrono::steady_clock::now();
    check(ort::parallel_for(api, context_, Tasks::run, count, 0, &tasks));
    time_in_parallel += std::chrono::steady_clock::now() - start;
    if (tasks.failure) std::rethrow_exception(tasks.failure);
  }

 private:
  // `shape` lends its memory.
  static Tensor described(const ort::Value* value, Shape shape) {
    ort::TypeAndShape* info;
    size_t rank;
    int type;
    check(ort::type_and_shape(api, value, &info));
    check(ort::element_type(api, info, &type));
    check(ort::rank(api, info, &rank));
    shape.resize(rank);
    check(ort::dimensions(api, info, shape.data(), rank));
    ort::release_type_and_shape(api, info);
    return {nullptr, static_cast<Type>(type), std::move(shape)};
  }

  void* allocate(size_t position, const Shape& shape) override {
    ort::Value* value;
    void* data;
    check(ort::output(api, context_, position, shape.data(), shape.size(), &value));
    check(ort::data(api, value, &data));
    if (position >= results_.size()) results_.resize(position + 1);
    return results_[position] = data;
  }

  ort::Context* context_;
  const std::vector<Tensor>& operands_;
  std::vector<void*>& results_;
  Index threads_;
};

// Each operator declares variadic inputs and outputs of any types; kernels check their own
// operands.
struct Adapter : ort::CustomOp {
  using Self = const ort::CustomOp*;

  static const NodeOperator& of(Self self) { return *static_cast<const Adapter*>(self)->wrapped; }

  explicit Adapter(const NodeOperator* op) : ort::CustomOp{}, wrapped(op) {
    version = ort::kVersion;
    name = [](Self self) { return of(self).name; };
    provider = [](Self) { return "CPUExecutionProvider"; };
    input_count = output_count = [](Self) { return size_t{1}; };
    input_characteristic = output_characteristic = [](Self, size_t) { return ort::kVariadic; };
    input_type = output_type = input_memory = [](Self, size_t) { return 0; };
    least_variadic_inputs = least_variadic_outputs = [](Self) { return 1; };
    inputs_are_homogeneous = outputs_are_homogeneous = [](Self) { return 0; };
    create = [](Self self, ort::Table, const ort::KernelInfo* info, void** kernel) {
      return guarded([&] { *kernel = new Node(of(self), info); });
    };
    compute = [](void* kernel, ort::Context* context) {
      return guarded([&] {
        Node& node = *static_cast<Node*>(kernel);
        NodeCall call(context, node);
        node.kernel(call);
      });
    };
    destroy = [](void* kernel) { delete static_cast<Node*>(kernel); };
  }

  const NodeOperator* wrapped;
};

ort::Domain* make_domain() {
  static std::deque<Adapter> adapters;
  ort::Domain* domain;
  check(ort::create_domain(api, "tilegrad", &domain));
  for (const NodeOperator* op : NodeOperator::all()) {
    check(ort::add_to_domain(api, domain, &adapters.emplace_back(op)));
  }
  return domain;
}

// For the sessions that ask for the environment's allocators.
void offer_arena() {
  static ort::MemoryInfo* memory;
  static ort::Allocator allocator{ort::kVersion,
                                  [](ort::Allocator*, size_t bytes) { return borrow(bytes); },
                                  [](ort::Allocator*, void* data) { give_back(data); },
                                  [](const ort::Allocator*) -> const auto* { return memory; },
                                  {}};
  ort::Environment* environment;
  check(ort::cpu_memory_info(api, 0, 0, &memory));
  check(ort::shared_environment(api, ort::kLogErrors, "tilegrad", &environment));
  // Some versions keep the one that the process has offered already, which is shared too.
  ort::Status* refusal = ort::register_allocator(api, environment, &allocator);
  if (refusal) ort::release_status(api, refusal);
}

}  // namespace
}  // namespace tilegrad

EXPORTED ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  using namespace tilegrad;
  api = base->api(ort::kVersion);
  return guarded([&] {
    static ort::Domain* const domain = (offer_arena(), make_domain());
    check(ort::add_domain(api, options, domain));
  });
}

// How long this thread's kernels have spent so far on work that they split into several tasks.
EXPORTED double SecondsInParallel() { return tilegrad::time_in_parallel.count(); }
