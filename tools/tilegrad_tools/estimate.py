"""Estimates whether an ONNX file or a PopTorch script's programs fit IPUs, and their speed."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import tilegrad
from tilegrad_compiler.files import write_whole
from tilegrad_sim.report.changes import TOLERANCE
from tilegrad_sim.report.markdown import literal
from tilegrad_sim.report.report import Comparison, Report
from tilegrad_sim.report.stored import read_reports
from tilegrad_tools.arguments import OPTIMIZERS, add_freezing, number

FAILED, UNDECIDED = 1, 3
_WITH_A_VALUE = "--target", "--report", "--baseline", "--tolerance", "--programs"
_SWITCHES = "--json", "--allow-undecided"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Exits with 0 if all fits, {FAILED} for an overflow or growth beyond the tolerance, and "
        f"{UNDECIDED} if the verdict is undecided. A script gets the arguments after it, other "
        "than the general options above, and all that follow --."
    )
    add = parser.add_argument
    add("model", type=Path, help="the .onnx file, or the .py script")
    add("--target", help="mk1, mk2, bow, c600, or a TOML file (default: the script's, or mk2)")
    add("--report", action="append", default=[], type=Path, metavar="FILE",
        help="also write the report, as .html or .json; may be repeated")  # fmt: skip
    add("--json", action="store_true", help="print the report as JSON")
    add("--baseline", type=Path, metavar="FILE", help="print what changed since this .json report")
    add("--tolerance", type=number(float, 0, 1), default=TOLERANCE, metavar="SHARE",
        help="by how much time and memory may grow (default: %(default)s)")  # fmt: skip
    add("--allow-undecided", action="store_true", help=f"exit with 0 instead of {UNDECIDED}")
    add("--programs", type=number(int, 1), metavar="N", help="end a script after this many")
    add = (group := parser.add_argument_group("for an ONNX file")).add_argument
    add("--batch-size", type=number(int, 1), help="for a free first dimension (default: 1)")
    add("--dim", action="append", default=[], type=_named_size, metavar="NAME=SIZE",
        help="the size of another free dimension; may be repeated")  # fmt: skip
    add("--optimizer", choices=OPTIMIZERS, help="estimate training with this, not inference")
    add_freezing(group)


def _named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not (name and size.isdecimal() and int(size)):
        raise argparse.ArgumentTypeError(f"{text} is not like sequence=128")
    return name, int(size)


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Ours, and the script's. argparse would take its `--batch-size`, or `--t` for `--target`."""
    rest, ours, theirs = iter(arguments), [], list[str]()
    for word in rest:
        ours.append(word)
        if word.endswith(".py"):
            break
    for word in rest:
        if word == "--":
            theirs += rest
        elif word.partition("=")[0] in (*_WITH_A_VALUE, *_SWITCHES):
            ours += [word, *islice(rest, int(word in _WITH_A_VALUE))]
        else:
            theirs.append(word)
    return ours, theirs


def main(options: argparse.Namespace) -> int:
    for path in options.report:
        if path.suffix.lower() not in (".html", ".json"):
            raise tilegrad.Error(f"A report is saved as .html or .json, but {path} is neither.")
    baselines = read_reports(options.baseline, Report) if options.baseline else []
    reports = _reports(options)
    comparisons = [
        report.compare(baseline, options.tolerance) if baseline else None
        for report, baseline in zip(reports, _paired(reports, baselines), strict=True)
    ]
    data = [report.to_dict() for report in reports]
    stored = data if len(data) > 1 else data[0]
    for path in options.report:
        if path.suffix.lower() == ".json":
            write_whole(path, json.dumps(stored).encode())
            continue
        for n, (report, comparison) in enumerate(zip(reports, comparisons, strict=True), 1):
            (comparison or report).save(path.with_stem(f"{path.stem}-{n}") if n > 1 else path)
    if options.json:
        print(json.dumps(stored, indent=2))
    elif options.baseline:
        print(*_markdown(reports, comparisons, baselines), sep="\n", end="")
    else:
        print(*(f"{x.name}\n" * bool(x.name) + str(x) for x in reports), sep="\n\n")
    verdicts = {report.verdict for report in reports}
    if "overflows" in verdicts or baselines or not all(x.passed for x in comparisons if x):
        return FAILED
    return UNDECIDED if "undecided" in verdicts and not options.allow_undecided else 0


def _reports(options: argparse.Namespace) -> list[Report]:
    if options.model.suffix != ".py":
        from tilegrad_tools.estimating.onnx_file import report_of

        return [report_of(options)]
    from tilegrad_tools.estimating.script import reports_of

    if any((options.batch_size, options.dim, options.optimizer, options.freeze, options.only)):
        raise tilegrad.Error("A script chooses its sizes and optimizer. Put its options after it.")
    return reports_of(options.model, options.arguments, options.target, options.programs)


def _paired(reports: Sequence[Report], baselines: list[Report]) -> list[Report | None]:
    """Takes each report's baseline out of the list: that of its name, or else the next one left."""

    def take(name: str | None) -> Report | None:
        found = next((i for i, x in enumerate(baselines) if name in (None, x.name)), None)
        return None if found is None else baselines.pop(found)

    by_name = [take(report.name) for report in reports]
    return [baseline or take(None) for baseline in by_name]


def _markdown(
    reports: Sequence[Report], comparisons: Sequence[Comparison | None], missing: Sequence[Report]
) -> Iterator[str]:
    for report, comparison in zip(reports, comparisons, strict=True):
        new = f"### {literal(report.name)}: Not in the baseline\n\nVerdict: {report.verdict}\n"
        yield str(comparison or new)
    for baseline in missing:
        yield f"### {literal(baseline.name)}: In the baseline, but no longer compiled\n"
