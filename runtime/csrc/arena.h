// The memory that all programs share. It is kept from step to step, for fresh pages cost more than
// many kernels do.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tilegrad {

constexpr size_t kLine = 64;  // bytes. Everything below starts on one.

// Throws std::bad_alloc.
void* borrow(size_t bytes);
void give_back(void* memory);

// Floats for the length of a scope, holding whatever was left in them. They are on a stack of the
// thread's own as far as that goes, which takes no lock.
class Scratch {
 public:
  explicit Scratch(int64_t count);
  Scratch(const Scratch&) = delete;
  ~Scratch();

  float* data() const& { return data_; }
  float* data() const&& = delete;

 private:
  float* data_;
  size_t stacked_;  // bytes, or 0 if they are borrowed
};

}  // namespace tilegrad
