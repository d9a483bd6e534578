"""Stages, phases and the strategies that put a model's blocks on IPUs. None changes a value."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Self

from tilegrad.poptorch.enums import AutoStage, Liveness
from tilegrad_compiler.core.values import Placement
from tilegrad_compiler.errors import UsageError


class Stage:
    """Blocks that share one IPU."""

    def __init__(self, *block_ids: str) -> None:
        if not all(isinstance(block, str) for block in block_ids):
            raise UsageError(f"Block ids must be strings, but got {block_ids}.")
        self.blocks = list(block_ids)
        self.ipu_id: int | None = None

    def __repr__(self) -> str:
        place = "" if self.ipu_id is None else f".ipu({self.ipu_id})"
        return f"Stage({', '.join(map(repr, self.blocks))}){place}"

    def ipu(self, ipu: int) -> Self:
        """Puts the stage on this IPU."""
        self.ipu_id = _checked_ipu(ipu)
        return self


def _checked_ipu(ipu: object) -> int:
    if not isinstance(ipu, Integral) or int(ipu) < 0:
        raise UsageError(f"An IPU is a number from 0, not {ipu!r}.")
    return int(ipu)


def _as_stage(entry: Stage | str | Sequence[str]) -> Stage:
    return (
        entry
        if isinstance(entry, Stage)
        else Stage(*entry if isinstance(entry, (list, tuple)) else [entry])
    )


class Phase:
    """Stages that run at the same time, or block ids that form one stage."""

    def __init__(self, *arg: Stage | str) -> None:
        ids = [entry for entry in arg if not isinstance(entry, Stage)]
        if ids and len(ids) != len(arg):
            raise UsageError("A Phase takes either stages or block ids, not both.")
        self.stages = [Stage(*ids)] if ids else list(map(_as_stage, arg))

    def stage(self, idx: int) -> Stage:
        """The stage at this position."""
        return self.stages[idx]

    def ipus(self, *ipus: int) -> Self:
        """Gives each stage its IPU."""
        if len(ipus) != len(self.stages):
            raise UsageError(f"The phase has {len(self.stages)} stages, and got {len(ipus)} IPUs.")
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)
        return self


class ExecutionStrategy:
    """The base of the four strategies."""

    def __init__(self, numbered: Sequence[tuple[int, Stage]], auto_stage: AutoStage | None) -> None:
        self.auto_stage = auto_stage
        self._stages: dict[str, tuple[int, Stage]] = {}
        for number, stage in numbered:
            for block in stage.blocks:
                if self._stages.setdefault(block, (number, stage)) != (number, stage):
                    raise UsageError(f"The block {block!r} is listed in more than one stage.")

    def __repr__(self) -> str:
        stages = dict.fromkeys(stage for _, stage in self._stages.values())
        listed = ", ".join(map(repr, stages)) or f"AutoStage.{getattr(self.auto_stage, 'name', '')}"
        return f"{type(self).__name__}({listed})"

    def stage(self, block_id: str) -> Stage:
        """The listed stage that has this block."""
        if block_id not in self._stages:
            raise UsageError(f"Unknown Block {block_id!r}. The stages have {list(self._stages)}.")
        return self._stages[block_id][1]

    def place(self, block: str, ipu_id: int | None, blocks_so_far: int) -> Placement:
        """Where a block goes that the trace meets for the first time."""
        ipu_id = None if ipu_id is None else _checked_ipu(ipu_id)
        if self.auto_stage is None:
            ipu, number = self.stage(block).ipu_id, self._stages[block][0]
            ipu_id = ipu_id if ipu is None else ipu
        elif self.auto_stage == AutoStage.AutoIncrement:
            number = blocks_so_far + 1
        elif ipu_id is None:
            raise UsageError(
                f"AutoStage.SameAsIpu is in use, but no IPU was specified for the block {block!r}. "
                "Give it an ipu_id, or use AutoStage.AutoIncrement."
            )
        else:
            number = ipu_id
        return Placement(block, number if ipu_id is None else ipu_id, number)


class _Staged(ExecutionStrategy):
    def __init__(self, *args: AutoStage | Stage | str | Sequence[str]) -> None:
        entries = [entry for entry in args if not isinstance(entry, AutoStage)]
        if len(entries) < len(args) > 1:
            raise UsageError("Give either one AutoStage or the stages, not both.")
        automatic = next((x for x in args if isinstance(x, AutoStage)), AutoStage.SameAsIpu)
        super().__init__(list(enumerate(map(_as_stage, entries))), None if entries else automatic)


class PipelinedExecution(_Staged):
    """Stages work at the same time, on successive micro-batches.

    Takes nothing, one `AutoStage`, or for each stage a `Stage`, a block id or a list of ids.
    """


class ShardedExecution(_Staged):
    """Stages run one after another. Takes what `PipelinedExecution` does."""


class _Phased(ExecutionStrategy):
    def __init__(self, *phases: Phase | Stage | str | Sequence[Stage | str]) -> None:
        if not phases:
            raise UsageError("Phased execution needs at least one phase.")
        self.phases = [
            x if isinstance(x, Phase) else Phase(x) if isinstance(x, (Stage, str)) else Phase(*x)
            for x in phases
        ]
        self.separate_backward_phase = False
        self.tensors_liveness = Liveness.OffChipAfterEachPhase
        super().__init__(
            [(i, s) for i, phase in enumerate(self.phases) for s in phase.stages], None
        )

    def phase(self, phase: int) -> Phase:
        """The phase at this position."""
        return self.phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        """The last forward phase and the first backward one are then two."""
        self.separate_backward_phase = use
        return self


class SerialPhasedExecution(_Phased):
    """Phases take turns on one group of IPUs, and their tensors wait in streaming memory."""

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        """When tensors may stay on the chip."""
        if not isinstance(liveness, Liveness):
            raise UsageError(f"liveness must be a Liveness, not {liveness!r}.")
        self.tensors_liveness = liveness
        return self


class ParallelPhasedExecution(_Phased):
    """Even phases run on even IPUs while the odd IPUs load the next phase, and so on."""

    def __init__(self, *phases: Phase | Stage | str | Sequence[Stage | str]) -> None:
        super().__init__(*phases)
        self.tensors_liveness = Liveness.AlwaysLive

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        """Whether the last forward phases' tensors leave the chip too."""
        self.tensors_liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self

    def place(self, block: str, ipu_id: int | None, blocks_so_far: int) -> Placement:
        """Also checks that the block's phase and IPU are both even or both odd."""
        placement = super().place(block, ipu_id, blocks_so_far)
        if (placement.ipu - placement.stage) % 2:
            raise UsageError(
                f"The block {block!r} is in phase {placement.stage} and on IPU {placement.ipu}. "
                "In parallel phases, both must be even or both odd."
            )
        return placement
