// What a kernel sees: tensors, attributes and threads, but nothing of onnxruntime.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "arena.h"

namespace tilegrad {

using Index = int64_t;
using Shape = std::vector<Index>;

// ONNX's numbers for element types.
enum class Type { kFloat = 1, kInt64 = 7, kBool = 9, kDouble = 11, kBFloat16 = 16 };

enum class BFloat16 : uint16_t {};

template <typename T>
constexpr Type kTypeOf = std::is_same_v<T, float>      ? Type::kFloat
                         : std::is_same_v<T, double>   ? Type::kDouble
                         : std::is_same_v<T, BFloat16> ? Type::kBFloat16
                                                       : Type::kInt64;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline Index product(const Shape& shape, size_t from = 0, size_t to = SIZE_MAX) {
  return std::accumulate(shape.begin() + from, shape.begin() + std::min(to, shape.size()), Index{1},
                         std::multiplies<>());
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

inline void clear(float* data, Index count) { std::fill_n(data, count, 0.0f); }

inline bool all_below(const Index* indices, Index count, Index limit) {
  uint64_t largest = 0;  // unsigned, so that a negative index is huge
  for (Index i = 0; i < count; ++i) largest = std::max<uint64_t>(largest, indices[i]);
  return count == 0 || largest < static_cast<uint64_t>(limit);
}

struct Tensor {
  void* data;
  Type type;
  Shape shape;

  Index size() const { return product(shape); }

  // Every access goes through here, so a kernel never trusts a type or a size.
  template <typename T>
  T* as(Index count) const {
    require(type == kTypeOf<T> && size() == count, "an operand has the wrong type or size");
    return static_cast<T*>(data);
  }
};

class Attributes {
 public:
  virtual Index integer(const char* name) const = 0;
  virtual Shape integers(const char* name) const = 0;
  virtual float real(const char* name) const = 0;
};

class Call {
 public:
  virtual size_t input_count() const = 0;
  virtual const Tensor& input(size_t position) const = 0;
  // For splitting work. No result may depend on it.
  virtual Index threads() const = 0;
  // Runs `task(i)` for every i below `count`, on the pool's threads.
  virtual void parallel(Index count, const std::function<void(Index)>& task) const = 0;

  template <typename T>
  T* output(size_t position, const Shape& shape) {
    return static_cast<T*>(allocate(position, shape));
  }

  // Splits `count` items of `cost` elements each into ranges that are worth a thread.
  template <typename Task>
  void in_ranges(Index count, Index cost, const Task& task) const {
    constexpr Index kElementsPerTask = 16384;
    if (count > 0 && count * std::max<Index>(cost, 1) <= kElementsPerTask) return task(0, count);
    const Index length = ceil_div(kElementsPerTask, std::max<Index>(cost, 1));
    parallel(ceil_div(count, length),
             [&](Index i) { task(i * length, std::min(count, (i + 1) * length)); });
  }

 private:
  virtual void* allocate(size_t position, const Shape& shape) = 0;
};

using Kernel = std::function<void(Call&)>;

// A static object of this type adds an operator to the library.
template <typename Settings>
struct Registered {
  Registered(const char* operator_name, Kernel (*maker)(const Settings&))
      : name(operator_name), make(maker) {
    all().push_back(this);
  }

  static std::vector<const Registered*>& all() {
    static std::vector<const Registered*> operators;
    return operators;
  }

  static const Registered& named(std::string_view wanted) {
    for (const Registered* op : all()) {
      if (wanted == op->name) return *op;
    }
    throw std::invalid_argument("an operator is unknown");
  }

  const char* name;
  Kernel (*make)(const Settings&);
};

using Operator = Registered<Attributes>;       // runs in a bundle
using NodeOperator = Registered<std::string>;  // onnxruntime runs it, from the attribute "text"

}  // namespace tilegrad
