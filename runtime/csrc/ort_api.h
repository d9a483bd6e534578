// The part of onnxruntime's C interface that we use. Its wheel ships no headers, but the
// interface is an append-only table of function pointers, so a position never changes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort {

constexpr uint32_t kVersion = 17;

struct Status;  // null means success
struct Domain;
struct SessionOptions;
struct KernelInfo;
struct Context;
struct Value;
struct TypeAndShape;
struct Environment;
struct MemoryInfo;

using Table = void (*const*)();

struct ApiBase {
  Table (*api)(uint32_t version);
};

template <size_t Position, typename Signature>
struct Entry;

template <size_t Position, typename Result, typename... Arguments>
struct Entry<Position, Result(Arguments...)> {
  Result operator()(Table table, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(table[Position])(arguments...);
  }
};

constexpr int kInvalidArgument = 2;
constexpr int kVariadic = 2;
constexpr int kLogErrors = 3;

struct Allocator {
  uint32_t version;
  void* (*allocate)(Allocator*, size_t);
  void (*free)(Allocator*, void*);
  const MemoryInfo* (*info)(const Allocator*);
  void* of_later_versions[8];
};

struct CustomOp {
  uint32_t version;
  void* legacy_create;
  const char* (*name)(const CustomOp*);
  const char* (*provider)(const CustomOp*);
  int (*input_type)(const CustomOp*, size_t);
  size_t (*input_count)(const CustomOp*);
  int (*output_type)(const CustomOp*, size_t);
  size_t (*output_count)(const CustomOp*);
  void* legacy_compute;
  void (*destroy)(void* kernel);
  int (*input_characteristic)(const CustomOp*, size_t);
  int (*output_characteristic)(const CustomOp*, size_t);
  int (*input_memory)(const CustomOp*, size_t);
  int (*least_variadic_inputs)(const CustomOp*);
  int (*inputs_are_homogeneous)(const CustomOp*);
  int (*least_variadic_outputs)(const CustomOp*);
  int (*outputs_are_homogeneous)(const CustomOp*);
  Status* (*create)(const CustomOp*, Table, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, Context*);
  void* infer_shapes;
  int (*first_version)(const CustomOp*);
  int (*last_version)(const CustomOp*);
};

constexpr Entry<0, Status*(int, const char*)> create_status;
constexpr Entry<2, const char*(const Status*)> error_message;
constexpr Entry<3, Status*(int, const char*, Environment**)> shared_environment;
constexpr Entry<26, Status*(const char*, Domain**)> create_domain;
constexpr Entry<27, Status*(Domain*, const CustomOp*)> add_to_domain;
constexpr Entry<28, Status*(SessionOptions*, Domain*)> add_domain;
constexpr Entry<51, Status*(const Value*, void**)> data;
constexpr Entry<60, Status*(const TypeAndShape*, int*)> element_type;
constexpr Entry<61, Status*(const TypeAndShape*, size_t*)> rank;
constexpr Entry<62, Status*(const TypeAndShape*, int64_t*, size_t)> dimensions;
constexpr Entry<65, Status*(const Value*, TypeAndShape**)> type_and_shape;
constexpr Entry<69, Status*(int, int, MemoryInfo**)> cpu_memory_info;
constexpr Entry<86, Status*(const KernelInfo*, const char*, int64_t*)> integer_attribute;
constexpr Entry<87, Status*(const KernelInfo*, const char*, char*, size_t*)> string_attribute;
constexpr Entry<88, Status*(const Context*, size_t*)> input_count;
constexpr Entry<90, Status*(const Context*, size_t, const Value**)> input;
constexpr Entry<91, Status*(Context*, size_t, const int64_t*, size_t, Value**)> output;
constexpr Entry<93, void(Status*)> release_status;
constexpr Entry<99, void(TypeAndShape*)> release_type_and_shape;
constexpr Entry<176, Status*(Environment*, Allocator*)> register_allocator;
constexpr Entry<274, Status*(const Context*, void (*)(void*, size_t), size_t, size_t, void*)>
    parallel_for;

}  // namespace ort
