// Calls back into Python from inside a step.

#include <chrono>

#include "exported.h"
#include "formulas.h"

// Gets a function's number and a request. True means success. Function 0 only lets Python handle
// its signals.
using HostCallback = bool (*)(int64_t function, int64_t* request);

namespace tilegrad {
namespace {

HostCallback callback = nullptr;

// The host knows the results' shapes only once it has them. Null means that there is no memory.
void* allocate_result(Call* call, size_t position, const Index* dims, size_t rank) noexcept {
  try {
    return call->output<void>(position, Shape(dims, dims + rank));
  } catch (const std::exception&) {
    return nullptr;
  }
}

// A request holds `allocate_result` and its first argument, then each operand's address and shape.
Kernel host_call(const std::string& text) {
  return [function = Formula::number_in(text)](Call& call) {
    Shape request{reinterpret_cast<Index>(allocate_result), reinterpret_cast<Index>(&call)};
    for (size_t i = 0; i < call.input_count(); ++i) {
      const Tensor& operand = call.input(i);
      request.push_back(reinterpret_cast<Index>(operand.data));
      request.insert(request.end(), operand.shape.begin(), operand.shape.end());
    }
    require(callback && callback(function, request.data()), "a function on the host failed");
  };
}

// Now and then, since it may have to wait for Python's lock.
Kernel handle_signals(const Attributes&) {
  using Clock = std::chrono::steady_clock;
  return [last = Clock::now()](Call& call) mutable {
    *call.output<float>(0, {}) = 0;
    if (Clock::now() - last < std::chrono::milliseconds(20)) return;
    require(callback && callback(0, nullptr), "a signal's handler failed");
    last = Clock::now();
  };
}

const NodeOperator kHostCall{"HostCall", host_call};
const Operator kHandleSignals{"HandleSignals", handle_signals};

}  // namespace
}  // namespace tilegrad

EXPORTED void SetHostCallback(HostCallback callback) { tilegrad::callback = callback; }
