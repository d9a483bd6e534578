// Calls back into Python from inside a step.

#include "kernel.h"

// Gets a function's number and the addresses of its inputs, then outputs. True means success.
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

const Operator kHostCall{"HostCall", {}, host_call};

}  // namespace
}  // namespace tilegrad

extern "C" __attribute__((visibility("default"))) void SetHostCallback(HostCallback callback) {
  tilegrad::callback = callback;
}
