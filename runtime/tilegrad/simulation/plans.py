"""A placement, and the PopTorch lines that say it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from keyword import iskeyword
from typing import Any

from tilegrad.poptorch.enums import AutoStage
from tilegrad.poptorch.in_forward.blocks import BeginBlock, removeBlocks
from tilegrad.poptorch.in_forward.hints import recomputationCheckpoint
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.placement import PipelinedExecution
from tilegrad.poptorch.settings.groups import TensorLocationSettings
from tilegrad_compiler.errors import Error
from tilegrad_sim.report.report import Report

_PATHS_IN_A_LINE = 4


def checkpoint_result(module: Any, inputs: Any, result: Any) -> None:
    """A forward hook. Of several results the first is kept."""
    recomputationCheckpoint(result[0] if isinstance(result, tuple) else result)


@dataclass(frozen=True)
class Choices:
    """Layers are named by their paths in the model."""

    stages: Mapping[str, int] = field(default_factory=dict)
    """The layer that begins each stage, and its IPU."""
    checkpoints: tuple[str, ...] = ()
    replicas: int = 1
    count: int = 1
    """The gradient accumulation, or in inference the device iterations."""
    is_training: bool = True
    proportions: Mapping[int, float] = field(default_factory=dict)
    recompute: bool = True
    optimizer_off_chip: bool = False

    def mark(self, model: Any) -> None:
        """Takes the place of the model's blocks, and of an earlier plan's checkpoints."""
        layers = dict(model.named_modules())
        if missing := [path for path in (*self.stages, *self.checkpoints) if path not in layers]:
            raise Error(f"The plan is for another model: this one has no {missing[0]}.")
        unmark(model)
        for path, ipu in self.stages.items():
            BeginBlock(layers[path], path, ipu)
        for path in self.checkpoints:
            layers[path].register_forward_hook(checkpoint_result)

    def options(self, base: Options) -> Options:
        """A copy of `base` with these choices."""
        options = base.clone().replicationFactor(self.replicas)
        options.setExecutionStrategy(PipelinedExecution(AutoStage.AutoIncrement))
        options.setAvailableMemoryProportion({f"IPU{i}": p for i, p in self.proportions.items()})
        options.autoRoundNumIPUs()
        if not self.is_training:
            return options.deviceIterations(self.count)
        options.Training.gradientAccumulation(self.count)
        location = TensorLocationSettings().useOnChipStorage(not self.optimizer_off_chip)
        options.TensorLocations.setOptimizerLocation(
            location.useReplicatedTensorSharding(self.replicas > 1)
        )
        if not self.recompute:
            options._Popart.set("autoRecomputation", 0)
        return options

    def lines(self) -> Iterator[str]:
        """Python that does what `mark` and `options` do."""
        for path, ipu in self.stages.items():
            yield f"poptorch.BeginBlock({_expression(path)}, {path!r}, ipu_id={ipu})"
        if self.checkpoints:
            yield "def keep(layer, inputs, y):"
            yield "    poptorch.recomputationCheckpoint(y[0] if isinstance(y, tuple) else y)"
            yield "for path in ["
            for start in range(0, len(self.checkpoints), _PATHS_IN_A_LINE):
                paths = self.checkpoints[start : start + _PATHS_IN_A_LINE]
                yield f"    {', '.join(map(repr, paths))},"
            yield "]:"
            yield "    model.get_submodule(path).register_forward_hook(keep)"
        strategy = "poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement)"
        yield f"options.setExecutionStrategy({strategy})"
        yield f"options.replicationFactor({self.replicas}).autoRoundNumIPUs()"
        shares = {f"IPU{ipu}": share for ipu, share in self.proportions.items()}
        yield f"options.setAvailableMemoryProportion({shares})"
        if not self.is_training:
            yield f"options.deviceIterations({self.count})"
            return
        yield f"options.Training.gradientAccumulation({self.count})"
        yield "options.TensorLocations.setOptimizerLocation("
        yield (
            f"    poptorch.TensorLocationSettings().useOnChipStorage({not self.optimizer_off_chip})"
            f".useReplicatedTensorSharding({self.replicas > 1})"
        )
        yield ")"
        if not self.recompute:
            yield 'options._Popart.set("autoRecomputation", 0)'


def unmark(model: Any) -> None:
    """Takes off the blocks, and the checkpoints that a plan has added."""
    removeBlocks(model)
    for layer in model.modules():
        for key in [k for k, hook in layer._forward_hooks.items() if hook is checkpoint_result]:
            del layer._forward_hooks[key]


def _expression(path: str) -> str:
    if all(part.isidentifier() and not iskeyword(part) for part in path.split(".")):
        return f"model.{path}"
    return f"model.get_submodule({path!r})"


class Plan:
    """The fastest placement that `plan` found. It prints as the lines that `apply` stands for."""

    def __init__(self, choices: Choices, options: Options, report: Report) -> None:
        self._choices, self._options, self.report = choices, options.clone(), report

    def apply(self, model: Any) -> Options:
        """Marks the model's blocks and checkpoints, and gives new options to run it with."""
        self._choices.mark(model)
        return self._choices.options(self._options)

    def __str__(self) -> str:
        report = self.report
        heading = (
            f"# Stages: {report.stages}. Replicas: {report.replicas}. IPUs: {report.ipus}. "
            f"Estimate: {report.samples_per_second:,.0f} samples/s. "
            f"Fullest tile: {report.peak_tile_bytes / report.tile_bytes:.0%}."
        )
        return "\n".join((heading, *self._choices.lines()))

    __repr__ = __str__
