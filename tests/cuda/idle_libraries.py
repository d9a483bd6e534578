"""Builds CUDA libraries that do nothing, so that onnxruntime's provider loads without a GPU.

It then says where it would run each node, though it computes none.
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

PREFIXES = {
    "libcublasLt.so.13": "cublasLt",
    "libcublas.so.13": "cublas",
    "libcurand.so.10": "curand",
    "libcudart.so.13": "(__)?cuda",
    "libcuda.so.1": "cu",
}
WORKING = {
    "cudaMalloc": "(void** p, size_t n) { *p = malloc(n); return 0; }",
    "cudaMallocHost": "(void** p, size_t n) { *p = malloc(n); return 0; }",
    "cudaGetDeviceCount": "(int* n) { *n = 1; return 0; }",
    "cudaGetDevice": "(int* n) { *n = 0; return 0; }",
    "cudaMemGetInfo": "(size_t* a, size_t* b) { *a = *b = 1ul << 34; return 0; }",
    "cudaStreamIsCapturing": "(void* s, int* status) { *status = 0; return 0; }",
    "cudaDeviceGetAttribute": "(int* value) { *value = 9; return 0; }",
    "cudaGetDeviceProperties": "(int* p) { for (int i = 64; i < 150; ++i) p[i] = 9; return 0; }",
}


def build(folder):
    package = Path(find_spec("onnxruntime").origin).parent
    provider = package / "capi" / "libonnxruntime_providers_cuda.so"
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", provider], text=True)
    names = {line.split()[-1].partition("@")[0] for line in listing.splitlines()}
    folder.mkdir(parents=True, exist_ok=True)
    for library, prefix in PREFIXES.items():
        names -= (own := {name for name in names if re.match(prefix, name)})
        bodies = (f"int {name}{WORKING.get(name, '() { return 0; }')}" for name in own)
        (versions := folder / "versions").write_text(f"{library} {{ global: *; }};")
        flags = f"-Wl,-soname,{library},--version-script,{versions}", "-o", folder / library
        source = "\n".join(["#include <stdlib.h>", *bodies])
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", *flags], input=source.encode(), check=True
        )


if __name__ == "__main__":
    build(Path(sys.argv[1]))
