// Calls back into Python from inside a step.

#include <chrono>

#include "kernel.h"

// Gets a function's number and the addresses of its inputs, then outputs. True means success.
// Function 0 only lets Python handle its signals.
using HostCallback = bool (*)(int64_t function, void** addresses);

namespace tilegrad {
namespace {

HostCallback callback = nullptr;

// `shapes` lists each output's rank and then its sizes.
Kernel host_call(const Attributes& attributes) {
  std::vector<Shape> shapes;
  const Shape list = attributes.integers("shapes");
  for (auto rank = list.begin(); rank != list.end(); rank += *rank + 1) {
    require(*rank >= 0 && *rank < list.end() - rank, "the shapes are malformed");
    shapes.emplace_back(rank + 1, rank + 1 + *rank);
  }
  return [shapes, function = attributes.integer("function")](Call& call) {
    std::vector<void*> addresses;
    for (size_t i = 0; i < call.input_count(); ++i) addresses.push_back(call.input(i).data);
    for (size_t i = 0; i < shapes.size(); ++i) addresses.push_back(call.output<void>(i, shapes[i]));
    require(callback && callback(function, addresses.data()), "a function on the host failed");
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

const Operator kOperators[] = {
    {"HostCall", {}, host_call},
    {"HandleSignals", {Type::kFloat}, handle_signals},
};

}  // namespace
}  // namespace tilegrad

extern "C" __attribute__((visibility("default"))) void SetHostCallback(HostCallback callback) {
  tilegrad::callback = callback;
}
