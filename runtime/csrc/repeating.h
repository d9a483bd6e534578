// Repeats a node's latest call without onnxruntime, whose checks are a fifth of a tiny step's time.
#pragma once

#include "kernel.h"

namespace tilegrad {

class LatestCall {
 public:
  explicit LatestCall(Kernel its_kernel) : kernel(std::move(its_kernel)) {}
  LatestCall(const LatestCall&) = delete;
  ~LatestCall();

  // To `RepeatCall`, for as long as this lives.
  void offer_as(Index key);

  Kernel kernel;
  std::vector<Tensor> operands;
  std::vector<void*> results;

 private:
  Index key_ = 0;
};

}  // namespace tilegrad
