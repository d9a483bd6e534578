cmake_minimum_required(VERSION 3.18)
project(tilegrad LANGUAGES CXX)

option(TILEGRAD_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${TILEGRAD_WERROR}>:-Werror>)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native runtime/csrc/module.cpp)
install(TARGETS _native DESTINATION tilegrad/native)

pybind11_add_module(simulator device_sim/csrc/module.cpp device_sim/csrc/planner.cpp
                    device_sim/csrc/tiles.cpp)
set_target_properties(simulator PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY simulator)
install(TARGETS simulator DESTINATION tilegrad_sim)

# One library per instruction set, so that no inline function built for a wider one can be
# linked into a narrower one.
file(GLOB KERNELS CONFIGURE_DEPENDS runtime/csrc/kernels/*.cpp)
function(build_for target)
  target_include_directories(${target} PRIVATE runtime/csrc)
  target_compile_options(${target} PRIVATE -O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast ${ARGN})
endfunction()

# Instruction sets that differ only in their matrix products share the other kernels' objects.
function(add_kernel_library instruction_set vectors)
  set(name kernels_${instruction_set})
  add_library(${name} MODULE runtime/csrc/multipliers/multipliers.cpp $<TARGET_OBJECTS:${vectors}>)
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so")
  build_for(${name} ${ARGN})
  install(TARGETS ${name} DESTINATION tilegrad/native)
endfunction()

function(add_kernels vectors)
  add_library(${vectors} OBJECT runtime/csrc/arena.cpp runtime/csrc/custom_ops.cpp
              runtime/csrc/repeating.cpp ${KERNELS})
  set_target_properties(${vectors} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  build_for(${vectors} ${ARGN})
  target_precompile_headers(${vectors} PRIVATE runtime/csrc/kernel.h runtime/csrc/kernels/simd.h)
  add_kernel_library(${vectors} ${vectors} ${ARGN})
endfunction()

add_kernels(baseline) # SSE2 on x86-64, NEON on Arm
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 ${AVX512})
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-bf16 COMPILER_HAS_AMX)
  if(COMPILER_HAS_AMX)
    add_kernel_library(avx512_bf16 avx512 ${AVX512} -mavx512bf16)
    add_kernel_library(amx avx512 ${AVX512} -mavx512bf16 -mamx-tile -mamx-bf16)
    target_compile_definitions(_native PRIVATE TILEGRAD_BFLOAT16)
  endif()
endif()
