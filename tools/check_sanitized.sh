#!/bin/sh
# Builds the kernels with sanitizers, for each instruction set here, and runs their tests on that.
set -eu
cd "$(dirname "$0")/.."

export TILEGRAD_KERNELS="$PWD/build/sanitized"
mkdir -p "$TILEGRAD_KERNELS"
compile="g++ -std=c++17 -O1 -g -fPIC -fvisibility=hidden -Iruntime/csrc
    -fsanitize=address,undefined -fno-sanitize-recover=all"
avx512="-mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma"
here=$(.venv/bin/python -c 'from tilegrad.native._native import *; print(*instruction_sets())')
# The last two only add bfloat16 products, and reuse avx512's other kernels.
for name in baseline avx2 avx512 avx512_bf16 amx; do
    echo "$here" | grep -qw $name || continue
    case $name in
        amx) flags="$avx512 -mavx512bf16 -mamx-tile -mamx-bf16" ;;
        avx512_bf16) flags="$avx512 -mavx512bf16" ;;
        avx512) flags=$avx512 ;;
        avx2) flags="-mavx2 -mfma" ;;
        *) flags="" ;;
    esac
    case $flags in
        *bf16*) ;;
        *) $compile $flags -r runtime/csrc/arena.cpp runtime/csrc/custom_ops.cpp \
            runtime/csrc/repeating.cpp runtime/csrc/kernels/*.cpp -o "$TILEGRAD_KERNELS/kernels.o" ;;
    esac
    $compile $flags -shared runtime/csrc/multipliers/multipliers.cpp "$TILEGRAD_KERNELS/kernels.o" \
        -o "$TILEGRAD_KERNELS/kernels_$name.so"
done
# These builds have no arena, so the test that measures it is for `make test` alone.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 .venv/bin/pytest -q -s tests/runtime/test_kernels.py \
    tests/runtime/test_bfloat16.py tests/runtime/test_products.py tests/runtime/test_output_layer.py \
    tests/runtime/test_any_size.py tests/runtime/test_host_calls.py tests/scripts/test_sizes.py \
    tests/runtime/test_repeating.py tests/fuzz/test_programs.py \
    tests/runtime/test_lowering.py::test_attention_does_not_repeat_shared_keys_and_values \
    tests/runtime/test_memory_plan.py::test_forgetting_and_bundling_give_the_same_bits \
    --deselect tests/runtime/test_output_layer.py::test_the_logits_are_not_stored
