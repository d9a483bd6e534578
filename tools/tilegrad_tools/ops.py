"""Lists the operators of an ONNX file, and what cannot be differentiated."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

_GRADIENTS = {
    "yes": "yes",
    "zero": "none needed: gives indices or truths",
    "quantises": "NO: rounds to integers",
    "no rule": "NO: has no rule, and runs on onnxruntime",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="the .onnx file")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def survey(path: Path) -> dict[str, Any]:
    from tilegrad_compiler.capture.onnx_files import roles
    from tilegrad_compiler.capture.onnx_files.evaluation import has_rule
    from tilegrad_compiler.capture.onnx_files.file import OnnxFile
    from tilegrad_compiler.capture.onnx_files.nodes import all_nodes, kind_of, needed_for

    file, counts = OnnxFile(path), Counter[tuple[str, str]]()
    for node in all_nodes(needed_for(file.nodes, file.outputs)):
        gradient = "zero" if roles.gives_only_indices(node, file.opsets) else "yes"
        if roles.cuts_gradient(node, file.opsets):
            gradient = "quantises" if has_rule(node, file.opsets) else "no rule"
        counts[kind_of(node), gradient] += 1
    weights, usage = file.weights(), file.usage()
    cut_off = roles.cut_off(file.nodes, file.opsets, weights, file.outputs)
    return {
        "opset": file.opsets[""],
        "operators": [
            {"name": name, "count": count, "gradient": gradient}
            for (name, gradient), count in sorted(counts.items())
        ],
        "trainable": {name: file.tensors[name].size for name in weights if name not in cut_off},
        "cut_off": cut_off,
        "also_named": {name: sorted(usage.aliases(name) - {name}) for name in weights},
    }


def main(options: argparse.Namespace) -> int:
    found = survey(options.model)
    if options.json:
        print(json.dumps(found, indent=2))
        return 0
    table = Table("Operator", "Nodes", "Gradient", box=None)
    for row in found["operators"]:
        table.add_row(row["name"], str(row["count"]), _GRADIENTS[row["gradient"]])
    Console(markup=False).print(table)
    trainable, cut_off = found["trainable"], found["cut_off"]
    print(f"\nTrainable: {len(trainable)} weights, with {sum(trainable.values()):,} elements.")
    print(f"Frozen, because a node after them passes no gradient: {len(cut_off)} weights.")
    for name, node in cut_off.items():
        print(f"  {name}: {node}")
    return 0
