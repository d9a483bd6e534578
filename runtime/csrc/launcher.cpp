// The custom operator `Launch`, which hands the addresses of its operands to Python. That launches
// a kernel on them. A step that is replayed as a CUDA graph does not come through here again.

#include <vector>

#include "exported.h"
#include "ort_api.h"

namespace {

struct Run {
  ort::Context* context;
  ort::Status* failure = nullptr;

  bool succeeds(ort::Status* status) { return !(failure = status); }
};

// The first operand is on the host, and holds the sizes that are not fixed.
using Handler = bool (*)(int64_t number, Run*, void* const* operands, size_t count);

ort::Table api;
Handler handler;

ort::Status* compute(void* number, ort::Context* context) {
  Run run{context};
  size_t count;
  if (!run.succeeds(ort::input_count(api, context, &count))) return run.failure;
  std::vector<void*> operands(count);
  for (size_t i = 0; i < count; ++i) {
    const ort::Value* value;
    if (!run.succeeds(ort::input(api, context, i, &value))) return run.failure;
    if (!run.succeeds(ort::data(api, value, &operands[i]))) return run.failure;
  }
  if (handler(*static_cast<int64_t*>(number), &run, operands.data(), count)) return nullptr;
  return run.failure ? run.failure : ort::create_status(api, ort::kInvalidArgument, "no launch");
}

struct Launch : ort::CustomOp {
  using Self = const ort::CustomOp*;

  explicit Launch(const char* name_of_provider) : ort::CustomOp{}, owner(name_of_provider) {
    version = ort::kVersion;
    name = [](Self) { return "Launch"; };
    provider = [](Self self) { return static_cast<const Launch*>(self)->owner; };
    input_count = [](Self) { return size_t{2}; };
    output_count = [](Self) { return size_t{1}; };
    input_characteristic = [](Self, size_t i) { return i ? ort::kVariadic : 0; };
    output_characteristic = [](Self, size_t) { return ort::kVariadic; };
    input_type = [](Self, size_t i) { return i ? 0 : ort::kInt64; };
    output_type = [](Self, size_t) { return 0; };
    input_memory = [](Self, size_t i) { return i ? 0 : ort::kOnTheHost; };
    least_variadic_inputs = [](Self) { return 0; };
    least_variadic_outputs = [](Self) { return 1; };
    inputs_are_homogeneous = outputs_are_homogeneous = [](Self) { return 0; };
    create = [](Self, ort::Table, const ort::KernelInfo* info, void** kernel) {
      int64_t number;
      ort::Status* failure = ort::integer_attribute(api, info, "number", &number);
      if (!failure) *kernel = new int64_t(number);
      return failure;
    };
    ort::CustomOp::compute = ::compute;
    destroy = [](void* number) { delete static_cast<int64_t*>(number); };
  }

  const char* owner;
};

}  // namespace

EXPORTED void SetHandler(Handler given) { handler = given; }

EXPORTED bool Allocate(Run* run, size_t position, const int64_t* shape, size_t rank, void** data) {
  ort::Value* value;
  return run->succeeds(ort::output(api, run->context, position, shape, rank, &value)) &&
         run->succeeds(ort::data(api, value, data));
}

// The CPU's provider has it too, for tests without a GPU.
EXPORTED ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  static const Launch operators[] = {Launch("CUDAExecutionProvider"),
                                     Launch("CPUExecutionProvider")};
  static ort::Domain* domain;
  api = base->api(ort::kVersion);
  static ort::Status* const failure = [] {
    ort::Status* status = ort::create_domain(api, "tilegrad", &domain);
    for (const Launch& op : operators)
      status = status ? status : ort::add_to_domain(api, domain, &op);
    return status;
  }();
  return failure ? failure : ort::add_domain(api, options, domain);
}
