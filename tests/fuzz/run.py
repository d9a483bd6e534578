"""Judges random programs: `python -m tests.fuzz.run --seeds 0:5000`."""

import argparse
import collections
import gc
import sys
import warnings

import torch

from tests.fuzz.comparison import judge, minimised
from tests.fuzz.programs import generate
from tests.fuzz.scripts import Script, judge_script


def seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def judge_program(seed, minimise):
    verdict = judge(program := generate(seed))
    if verdict.kind == "failed" and minimise:
        print(program := minimised(program))
        verdict = judge(program)
    layers = " ".join(layer.name for layer in program.layers)
    return verdict._replace(reason=f"[{layers}] {verdict.reason}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seeds, nargs="+", required=True, help="N, or FIRST:END")
    parser.add_argument("--minimise", action="store_true", help="shrink each program that fails")
    parser.add_argument("--scripts", action="store_true", help="judge scripts, not programs")
    arguments, counts = parser.parse_args(), collections.Counter()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    gc.set_threshold(50_000)
    for seed in (seed for span in arguments.seeds for seed in span):
        if arguments.scripts:
            verdict = judge_script(Script(seed))
        else:
            verdict = judge_program(seed, arguments.minimise)
        counts[verdict.kind] += 1
        if counts.total() == 1:  # all is imported now, and the collector need not walk it again
            gc.collect()
            gc.freeze()
        if verdict.kind not in ("agreed", "refused"):
            print(f"{seed} {verdict.kind} {verdict.reason}", flush=True)
        if counts.total() % 50 == 0:
            print(f"up to {seed}: {dict(counts)}", flush=True)
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
