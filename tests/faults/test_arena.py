"""All programs share one arena, which survives running out of memory and goes with them."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from graphs import caller, on_numpy, program_of
from tilegrad.backends.cpu.backend import Cpu
from tilegrad.backends.cpu.library import release_memory
from tilegrad.backends.provider import Provider
from tilegrad.backends.sessions import CPU
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.symbols import Symbol
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.errors import Error

A, MEGABYTE = Symbol.named("a"), 2**20
BACKENDS = {"cpu": Cpu(lambda: 2), "provider": Provider([(CPU, {})], lambda: 2)}


def megabytes(kind="VmRSS"):
    return int(Path("/proc/self/status").read_text().partition(f"{kind}:")[2].split()[0]) / 1024


def compiled(function, shape, backend="cpu"):
    return caller(BACKENDS[backend].load(program_of(function, [Value(shape, FLOAT32)])))


def table(x):
    return x.reshape(x.size, 1) * x


def mixed(x):
    """Its tables come from our kernels and from onnxruntime's."""
    return [op.Tanh(op.Sin(table(x))).mean((1,), keepdims=False)]


def ones(*shape):
    return np.ones(shape, FLOAT32)


@pytest.mark.parametrize("backend", BACKENDS)
def test_16_programs_hold_what_one_needs_and_give_it_back(backend):
    steps = {size: compiled(mixed, (size,), backend) for size in range(2048, 2064)}
    gc.collect()
    before = megabytes()
    for size in steps:
        steps[size](ones(size))
    assert 30 < megabytes() - before < 60  # a table has 16
    steps.clear()
    gc.collect()
    assert megabytes() - before < 10


def test_sizes_below_the_largest_add_no_memory():
    step = compiled(mixed, (A,))
    step(ones(1500))
    before = megabytes()
    for size in np.random.default_rng(0).permutation(range(1, 1500, 5)):
        step(ones(size))
    assert megabytes() - before < 4


def test_growing_sizes_leave_no_gaps():
    step = compiled(mixed, (A,))
    gc.collect()
    step(ones(2048))
    for_the_largest = release_memory()
    for size in range(128, 2049, 64):
        step(ones(size))
    assert 32 * MEGABYTE < release_memory() < for_the_largest + MEGABYTE


def test_threads_share_it():
    def check(seed):
        random, step = np.random.default_rng(seed), steps[seed]
        for size in random.integers(1, 400, 40):
            x = random.normal(size=size).astype(FLOAT32)
            assert_allclose(step(x)[0], on_numpy(mixed, [x])[0], atol=1e-6)

    steps = [compiled(mixed, (A,)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(4)))


@contextmanager
def little_memory():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int(megabytes("VmSize") + 200) * MEGABYTE, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def attended(x):
    """Each head's task takes scratch memory for whole tiles, over 50 floats a feature."""
    rows = x.reshape(2, 1, x.size // 2)
    return [op.ScaledAttention(rows, rows, rows, scale=1.0, causal=False, rate=0.0, stream=0)]


@pytest.mark.parametrize(
    ("function", "backend"),
    [
        pytest.param(lambda x: [table(x).sum((1,))], "cpu", id="inside a bundle"),
        pytest.param(mixed, "cpu", id="from a bundle"),
        pytest.param(lambda x: [table(x.cast(np.dtype(float))).sum((1,))], "cpu", id="onnxruntime"),
        pytest.param(lambda x: [table(x)], "cpu", id="a result"),
        pytest.param(attended, "cpu", id="a task"),
        pytest.param(mixed, "provider", id="a provider"),
        pytest.param(lambda x: [table(x)], "provider", id="a provider's result"),
    ],
)
def test_a_smaller_batch_works_after_running_out_of_memory(function, backend):
    step, small, large = compiled(function, (2 * A,), backend), ones(1000), ones(2**21)
    step(small)
    with little_memory():
        with pytest.raises(Error, match=r"not enough memory\. Try a smaller batch"):
            step(large)
        assert_allclose(step(small)[0], on_numpy(function, [small])[0], rtol=1e-5)


def test_results_that_a_loop_drops_need_no_fresh_pages():
    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    step, x = compiled(lambda x: [table(x)], (4096,)), ones(4096)
    counts = []
    for _ in range(13):
        (y,) = step(x)
        counts.append(faults())
    assert y.all() and counts[-1] - counts[2] < 100  # even huge pages would be 32 a step


def test_results_that_were_collected_keep_their_values_and_then_go_to_the_system():
    step = compiled(lambda x: [table(x)], (1024,))
    before = megabytes()
    rows = [step(ones(1024) * i)[0][-1] for i in range(40)]
    assert [row[0] for row in rows] == [i * i for i in range(40)]
    assert megabytes() - before > 140  # a table has 4
    rows.clear()
    assert megabytes() - before < 25
