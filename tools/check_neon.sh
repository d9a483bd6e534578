#!/bin/sh
# Builds the kernels for Arm, and runs their tests with those under qemu, in the baseline's place.
# It needs Debian's g++-aarch64-linux-gnu and qemu-user.
set -eu
cd "$(dirname "$0")/.."

export TILEGRAD_KERNELS="$PWD/build/neon" KERNEL_SERVER="qemu-aarch64 build/neon/server"
mkdir -p "$TILEGRAD_KERNELS"
flags="-std=c++17 -O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast -Iruntime/csrc
    -Wall -Wextra -Wshadow -Werror runtime/csrc/arena.cpp tests/portable/remote_kernels.cpp"
aarch64-linux-gnu-g++ $flags -DSERVER -static runtime/csrc/kernels/*.cpp \
    runtime/csrc/multipliers/multipliers.cpp -o "$TILEGRAD_KERNELS/server"
g++ $flags -shared -fPIC -fvisibility=hidden runtime/csrc/custom_ops.cpp runtime/csrc/repeating.cpp \
    runtime/csrc/kernels/host_call.cpp -o "$TILEGRAD_KERNELS/kernels_baseline.so"
.venv/bin/python -c '
import sys, pytest
from tilegrad.native import _native
_native.instruction_sets = lambda: ["baseline"]
sys.exit(pytest.main(sys.argv[1:]))
' -q tests/runtime/test_kernels.py tests/runtime/test_bfloat16.py tests/runtime/test_products.py
